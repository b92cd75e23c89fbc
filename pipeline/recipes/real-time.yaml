# The default recipe's labels, which need no human box, and YOLO-World's lightweight detector.
train:
  head: yolo
  model: timm/mobilenetv3_large_100.ra_in1k
  size: 384
  names_an_image: 80
