about: DEO's components, added one by one. The last row differs only on shards with high-resolution photographs.
variants:
  self-distillation: {loss.a1: 0, loss.a2: 0, loss.a3: 0, views.colour: 0, views.sharp_rgb: false}
  with class token: {loss.a2: 0, loss.a3: 0, loss.optical_path: false, views.colour: 0, views.sharp_rgb: false}
  with optical path: {loss.a2: 0, loss.a3: 0, loss.optical_path: true, views.colour: 0, views.sharp_rgb: false}
  with patch tokens: {loss.optical_path: true, views.colour: 0, views.sharp_rgb: false}
  with optical augmentation: {loss.optical_path: true, views.colour: 1, views.sharp_rgb: false}
  with high-resolution RGB: {loss.optical_path: true, views.colour: 1, views.sharp_rgb: true}
