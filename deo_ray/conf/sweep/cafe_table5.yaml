job: train-cafe
about: CAFe-DINO's Table 5, reducing to one channel before upsampling.
grid:
  cafe.reduce_first: [false, true]
