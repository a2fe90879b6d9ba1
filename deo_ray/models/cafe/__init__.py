"""CAFe-DINO: segmentation into classes named in words. Nothing is imported here, so that `config` needs no torch."""
