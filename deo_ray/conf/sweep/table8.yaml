about: Table 8 of DEO's supplement. The first three rows use the preset's student, which is Swin-B in preset=paper.
variants:
  contrastive: {}
  masked image modelling: {loss.objective: masked}
  no coding rate: {loss.gamma: 0}
  Swin-T: {student.size: swin_t}
  ViT-S/8: {student.size: vit_s8}
  ViT-B/8: {student.size: vit_b8}
  Swin-T with shift: {student.size: swin_t, views.shift: 0.1}
