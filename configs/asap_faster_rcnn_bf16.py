_base_ = 'asap_faster_rcnn.py'

model = dict(network='bf16')
