# The small YOLOv5, with the plain SGD that the peer has.
task: detection
rounds: 4
data: {train: coco_yolo/config.yaml, image_size: 320, augment: []}
partition: {kind: iid, clients: 4}
clients_per_round: 4
model: {name: yolov5}
client: {optimizer: sgd, lr: 0.001, momentum: 0, nesterov: false, weight_decay: 0, schedule: constant, batch_size: 8, accumulation: 1, epochs: 1}
