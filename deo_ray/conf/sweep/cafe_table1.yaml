# Beside data.url, make each coco-stuff-N with `deo-ray shard ... --dataset coco-stuff:N`.
job: train-cafe
about: CAFe-DINO's Table 1, the 41 chosen classes against 41 drawn at random. Set data.validation_url to one benchmark.
seeds: 1
variants:
  chosen classes: {}
  random classes 1: {data.url: ../coco-stuff-1}
  random classes 2: {data.url: ../coco-stuff-2}
  random classes 3: {data.url: ../coco-stuff-3}
  random classes 4: {data.url: ../coco-stuff-4}
  random classes 5: {data.url: ../coco-stuff-5}
