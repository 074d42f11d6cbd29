# Four clients fit a few images, which shows that the detector learns and is no measure of its accuracy.
# Name a small YOLO data set with --set data.train=FILE.
task: detection
rounds: 400
evaluate_every: 100
data: {train: coco128/data.yaml, image_size: 160, augment: []}
partition: {kind: iid, clients: 4}
model: {name: yolov5, width: 0.25}
client: {lr: 0.01, momentum: 0, batch_size: 8, accumulation: 1, schedule: constant}
server: {optimizer: {kind: adam, tau: 1e-6}, lr: 0.005}
