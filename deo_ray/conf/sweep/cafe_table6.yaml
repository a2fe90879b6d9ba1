job: train-cafe
about: CAFe-DINO's Table 6, linear against full attention across classes, and the released code's.
grid:
  cafe.class_attention: [classes, linear, heads]
