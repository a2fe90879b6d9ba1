job: train-cafe
about: CAFe-DINO's Table 4, which encoders are trained.
grid:
  cafe.encoders: [vision, text, both, neither]
