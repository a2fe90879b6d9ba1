about: The optical teacher. DINOv3 needs its licence accepted, and RADIO runs NVIDIA's code from torch.hub.
variants:
  DINOv3: {teacher.name: vit_large_patch16_dinov3.lvd1689m}
  DINOv2: {teacher.name: vit_large_patch14_dinov2.lvd142m}
  RADIOv2.5: {teacher.name: radio_v2.5-l}
