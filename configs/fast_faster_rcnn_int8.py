_base_ = 'greedy_faster_rcnn.py'

model = dict(type='mmdet_asap.accelerated', base_type='FasterRCNN', network='int8')
