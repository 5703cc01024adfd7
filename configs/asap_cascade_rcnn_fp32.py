_base_ = 'asap_cascade_rcnn.py'

model = dict(network='fp32')
