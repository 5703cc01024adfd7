# Written with commit 31329ec.
_base_/safe_checkpoints.py: null
asap_cascade_mask_rcnn.py:
  type: mmdet_asap.accelerated
  data_preprocessor: &id004
    type: DetDataPreprocessor
    mean: [123.675, 116.28, 103.53]
    std: [58.395, 57.12, 57.375]
    bgr_to_rgb: true
    pad_mask: true
    pad_size_divisor: 32
  backbone: &id011
    type: ResNet
    depth: 50
    num_stages: 4
    out_indices: [0, 1, 2, 3]
    frozen_stages: 1
    norm_cfg: &id005 {type: BN, requires_grad: true}
    norm_eval: true
    style: pytorch
    init_cfg: &id040 {type: Pretrained, checkpoint: 'torchvision://resnet50'}
  neck: &id006
    type: FPN
    in_channels: [256, 512, 1024, 2048]
    out_channels: 256
    num_outs: 5
  rpn_head: &id007
    type: mmdet_asap.ASAPRPNHead
    in_channels: 256
    feat_channels: 256
    anchor_generator: &id028
      type: AnchorGenerator
      scales: [8]
      ratios: [0.5, 1.0, 2.0]
      strides: [4, 8, 16, 32, 64]
    bbox_coder: &id029
      type: DeltaXYWHBBoxCoder
      target_means: [0.0, 0.0, 0.0, 0.0]
      target_stds: [1.0, 1.0, 1.0, 1.0]
    loss_cls: &id030 {type: CrossEntropyLoss, use_sigmoid: true, loss_weight: 1.0}
    loss_bbox: &id042 {type: SmoothL1Loss, beta: 0.1111111111111111, loss_weight: 1.0}
  roi_head: &id008
    type: CascadeRoIHead
    num_stages: 3
    stage_loss_weights: [1, 0.5, 0.25]
    bbox_roi_extractor: &id012
      type: SingleRoIExtractor
      roi_layer: &id077 {type: RoIAlign, output_size: 7, sampling_ratio: 0}
      out_channels: 256
      featmap_strides: [4, 8, 16, 32]
    bbox_head:
    - &id013
      type: Shared2FCBBoxHead
      in_channels: 256
      fc_out_channels: 1024
      roi_feat_size: 7
      num_classes: 80
      bbox_coder: &id031
        type: DeltaXYWHBBoxCoder
        target_means: [0.0, 0.0, 0.0, 0.0]
        target_stds: [0.1, 0.1, 0.2, 0.2]
      reg_class_agnostic: true
      loss_cls: &id001 {type: CrossEntropyLoss, use_sigmoid: false, loss_weight: 1.0}
      loss_bbox: &id002 {type: SmoothL1Loss, beta: 1.0, loss_weight: 1.0}
    - &id014
      type: Shared2FCBBoxHead
      in_channels: 256
      fc_out_channels: 1024
      roi_feat_size: 7
      num_classes: 80
      bbox_coder: &id043
        type: DeltaXYWHBBoxCoder
        target_means: [0.0, 0.0, 0.0, 0.0]
        target_stds: [0.05, 0.05, 0.1, 0.1]
      reg_class_agnostic: true
      loss_cls: *id001
      loss_bbox: *id002
    - &id015
      type: Shared2FCBBoxHead
      in_channels: 256
      fc_out_channels: 1024
      roi_feat_size: 7
      num_classes: 80
      bbox_coder: &id044
        type: DeltaXYWHBBoxCoder
        target_means: [0.0, 0.0, 0.0, 0.0]
        target_stds: [0.033, 0.033, 0.067, 0.067]
      reg_class_agnostic: true
      loss_cls: *id001
      loss_bbox: *id002
    mask_roi_extractor:
      type: SingleRoIExtractor
      roi_layer: {type: RoIAlign, output_size: 14, sampling_ratio: 0}
      out_channels: 256
      featmap_strides: [4, 8, 16, 32]
    mask_head:
      type: FCNMaskHead
      num_convs: 4
      in_channels: 256
      conv_out_channels: 256
      num_classes: 80
      loss_mask: {type: CrossEntropyLoss, use_mask: true, loss_weight: 1.0}
  train_cfg: &id009
    rpn: &id016
      assigner: &id033 {type: MaxIoUAssigner, pos_iou_thr: 0.7, neg_iou_thr: 0.3, min_pos_iou: 0.3, match_low_quality: true,
        ignore_iof_thr: -1}
      sampler: &id034 {type: RandomSampler, num: 256, pos_fraction: 0.5, neg_pos_ub: -1, add_gt_as_proposals: false}
      allowed_border: 0
      pos_weight: -1
      debug: false
    rpn_proposal: &id017
      nms_pre: 2000
      max_per_img: 2000
      nms: &id035 {type: nms, iou_threshold: 0.7}
      min_bbox_size: 0
    rcnn:
    - assigner: &id018 {type: MaxIoUAssigner, pos_iou_thr: 0.5, neg_iou_thr: 0.5, min_pos_iou: 0.5, match_low_quality: false,
        ignore_iof_thr: -1}
      sampler: &id003 {type: RandomSampler, num: 512, pos_fraction: 0.25, neg_pos_ub: -1, add_gt_as_proposals: true}
      mask_size: 28
      pos_weight: -1
      debug: false
    - assigner: &id019 {type: MaxIoUAssigner, pos_iou_thr: 0.6, neg_iou_thr: 0.6, min_pos_iou: 0.6, match_low_quality: false,
        ignore_iof_thr: -1}
      sampler: *id003
      mask_size: 28
      pos_weight: -1
      debug: false
    - assigner: &id020 {type: MaxIoUAssigner, pos_iou_thr: 0.7, neg_iou_thr: 0.7, min_pos_iou: 0.7, match_low_quality: false,
        ignore_iof_thr: -1}
      sampler: *id003
      mask_size: 28
      pos_weight: -1
      debug: false
  test_cfg: &id010
    rpn: &id021
      nms_pre: 1000
      max_per_img: 1000
      nms: &id041 {type: ASAPNMS, iou_threshold: 0.7, gamma: 0.3}
      min_bbox_size: 0
    rcnn: &id067
      score_thr: 0.05
      nms: &id022 {type: nms, iou_threshold: 0.5}
      max_per_img: 100
      mask_thr_binary: 0.5
  base_type: CascadeRCNN
asap_cascade_mask_rcnn_r101.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id004
  backbone: &id027
    type: ResNet
    depth: 101
    num_stages: 4
    out_indices: [0, 1, 2, 3]
    frozen_stages: 1
    norm_cfg: *id005
    norm_eval: true
    style: pytorch
    init_cfg: {type: Pretrained, checkpoint: 'torchvision://resnet101'}
  neck: *id006
  rpn_head: *id007
  roi_head: *id008
  train_cfg: *id009
  test_cfg: *id010
  base_type: CascadeRCNN
asap_cascade_rcnn.py:
  type: mmdet_asap.accelerated
  data_preprocessor: &id023
    type: DetDataPreprocessor
    mean: [123.675, 116.28, 103.53]
    std: [58.395, 57.12, 57.375]
    bgr_to_rgb: true
    pad_size_divisor: 32
  backbone: *id011
  neck: *id006
  rpn_head: *id007
  roi_head: &id024
    type: CascadeRoIHead
    num_stages: 3
    stage_loss_weights: [1, 0.5, 0.25]
    bbox_roi_extractor: *id012
    bbox_head:
    - *id013
    - *id014
    - *id015
  train_cfg: &id025
    rpn: *id016
    rpn_proposal: *id017
    rcnn:
    - &id036
      assigner: *id018
      sampler: *id003
      pos_weight: -1
      debug: false
    - assigner: *id019
      sampler: *id003
      pos_weight: -1
      debug: false
    - assigner: *id020
      sampler: *id003
      pos_weight: -1
      debug: false
  test_cfg: &id026
    rpn: *id021
    rcnn: &id055
      score_thr: 0.05
      nms: *id022
      max_per_img: 100
  base_type: CascadeRCNN
asap_cascade_rcnn_bf16.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id007
  roi_head: *id024
  train_cfg: *id025
  test_cfg: *id026
  base_type: CascadeRCNN
  network: bf16
asap_cascade_rcnn_fp32.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id007
  roi_head: *id024
  train_cfg: *id025
  test_cfg: *id026
  base_type: CascadeRCNN
  network: fp32
asap_cascade_rcnn_r101.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id027
  neck: *id006
  rpn_head: *id007
  roi_head: *id024
  train_cfg: *id025
  test_cfg: *id026
  base_type: CascadeRCNN
asap_faster_rcnn.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: &id037
    type: mmdet_asap.ASAPRPNHead
    in_channels: 256
    feat_channels: 256
    anchor_generator: *id028
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: &id032 {type: L1Loss, loss_weight: 1.0}
  roi_head: &id038
    type: StandardRoIHead
    bbox_roi_extractor: *id012
    bbox_head:
      type: Shared2FCBBoxHead
      in_channels: 256
      fc_out_channels: 1024
      roi_feat_size: 7
      num_classes: 80
      bbox_coder: *id031
      reg_class_agnostic: false
      loss_cls: *id001
      loss_bbox: *id032
  train_cfg: &id039
    rpn: &id050
      assigner: *id033
      sampler: *id034
      allowed_border: -1
      pos_weight: -1
      debug: false
    rpn_proposal:
      nms_pre: 2000
      max_per_img: 1000
      nms: *id035
      min_bbox_size: 0
    rcnn: *id036
  test_cfg: *id026
  base_type: FasterRCNN
asap_faster_rcnn_bf16.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id037
  roi_head: *id038
  train_cfg: *id039
  test_cfg: *id026
  base_type: FasterRCNN
  network: bf16
asap_faster_rcnn_fp32.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id037
  roi_head: *id038
  train_cfg: *id039
  test_cfg: *id026
  base_type: FasterRCNN
  network: fp32
asap_faster_rcnn_r101.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id027
  neck: *id006
  rpn_head: *id037
  roi_head: *id038
  train_cfg: *id039
  test_cfg: *id026
  base_type: FasterRCNN
asap_faster_rcnn_soft_nms.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id037
  roi_head: *id038
  train_cfg: *id039
  test_cfg:
    rpn: *id021
    rcnn: &id071
      score_thr: 0.05
      nms: {type: soft_nms, iou_threshold: 0.5}
      max_per_img: 100
  base_type: FasterRCNN
asap_faster_rcnn_voc.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id037
  roi_head: &id072
    type: StandardRoIHead
    bbox_roi_extractor: *id012
    bbox_head:
      type: Shared2FCBBoxHead
      in_channels: 256
      fc_out_channels: 1024
      roi_feat_size: 7
      num_classes: 20
      bbox_coder: *id031
      reg_class_agnostic: false
      loss_cls: *id001
      loss_bbox: *id032
  train_cfg: *id039
  test_cfg: *id026
  base_type: FasterRCNN
asap_rpn_15_anchors.py:
  type: RPN
  data_preprocessor: *id023
  backbone: &id073
    type: ResNet
    depth: 50
    num_stages: 3
    out_indices: [2]
    frozen_stages: 1
    norm_cfg: *id005
    norm_eval: true
    style: pytorch
    init_cfg: *id040
    strides: [1, 2, 2]
    dilations: [1, 1, 1]
  neck: &id074
    type: ChannelMapper
    kernel_size: 1
    act_cfg: null
    in_channels: [1024]
    out_channels: 128
  rpn_head:
    type: mmdet_asap.ASAPRPNHead
    in_channels: 128
    feat_channels: 128
    anchor_generator: &id075
      type: AnchorGenerator
      scales: [2, 4, 7, 13, 24]
      ratios: [0.5, 1.0, 2.0]
      strides: [16]
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: *id032
    num_convs: 3
  train_cfg: &id076
    rpn:
      assigner: {type: MaxIoUAssigner, pos_iou_thr: 0.7, neg_iou_thr: 0.3, min_pos_iou: 0.3, ignore_iof_thr: -1}
      sampler: *id034
      allowed_border: -1
      pos_weight: -1
      debug: false
  test_cfg:
    rpn: &id078
      nms_pre: 12000
      max_per_img: 300
      nms: *id041
      min_bbox_size: 0
demo/_base_/scenes.py: null
demo/asap_cascade_rcnn.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: &id046
    type: ResNet
    depth: 18
    num_stages: 3
    out_indices: [0, 1, 2]
    frozen_stages: -1
    norm_cfg: *id005
    norm_eval: false
    style: pytorch
    init_cfg: null
    base_channels: 16
    strides: [1, 2, 2]
    dilations: [1, 1, 1]
  neck: &id047
    type: FPN
    in_channels: [16, 32, 64]
    out_channels: 32
    num_outs: 3
  rpn_head:
    type: mmdet_asap.ASAPRPNHead
    in_channels: 32
    feat_channels: 32
    anchor_generator: &id048
      type: AnchorGenerator
      scales: [5]
      ratios: [0.5, 1.0, 2.0]
      strides: [4, 8, 16]
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: *id042
  roi_head: &id053
    type: CascadeRoIHead
    num_stages: 3
    stage_loss_weights: [1, 0.5, 0.25]
    bbox_roi_extractor: &id049
      type: SingleRoIExtractor
      roi_layer: {type: RoIAlign, output_size: 5, sampling_ratio: 1}
      out_channels: 32
      featmap_strides: [4]
    bbox_head:
    - type: Shared2FCBBoxHead
      in_channels: 32
      fc_out_channels: 128
      roi_feat_size: 5
      num_classes: 5
      bbox_coder: *id031
      reg_class_agnostic: true
      loss_cls: *id001
      loss_bbox: *id002
    - type: Shared2FCBBoxHead
      in_channels: 32
      fc_out_channels: 128
      roi_feat_size: 5
      num_classes: 5
      bbox_coder: *id043
      reg_class_agnostic: true
      loss_cls: *id001
      loss_bbox: *id002
    - type: Shared2FCBBoxHead
      in_channels: 32
      fc_out_channels: 128
      roi_feat_size: 5
      num_classes: 5
      bbox_coder: *id044
      reg_class_agnostic: true
      loss_cls: *id001
      loss_bbox: *id002
  train_cfg: &id054
    rpn: *id016
    rpn_proposal: &id051
      nms_pre: 200
      max_per_img: 200
      nms: *id035
      min_bbox_size: 0
    rcnn:
    - &id052
      assigner: *id018
      sampler: &id045 {type: RandomSampler, num: 128, pos_fraction: 0.5, neg_pos_ub: -1, add_gt_as_proposals: true}
      pos_weight: -1
      debug: false
    - assigner: *id019
      sampler: *id045
      pos_weight: -1
      debug: false
    - assigner: *id020
      sampler: *id045
      pos_weight: -1
      debug: false
  test_cfg: *id026
  base_type: CascadeRCNN
demo/asap_faster_rcnn.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id046
  neck: *id047
  rpn_head:
    type: mmdet_asap.ASAPRPNHead
    in_channels: 32
    feat_channels: 32
    anchor_generator: *id048
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: *id032
  roi_head: &id056
    type: StandardRoIHead
    bbox_roi_extractor: *id049
    bbox_head:
      type: Shared2FCBBoxHead
      in_channels: 32
      fc_out_channels: 128
      roi_feat_size: 5
      num_classes: 5
      bbox_coder: *id031
      reg_class_agnostic: false
      loss_cls: *id001
      loss_bbox: *id032
  train_cfg: &id057
    rpn: *id050
    rpn_proposal: *id051
    rcnn: *id052
  test_cfg: *id026
  base_type: FasterRCNN
demo/fast_retinanet.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id046
  neck: &id059
    type: FPN
    in_channels: [16, 32, 64]
    out_channels: 48
    start_level: 1
    add_extra_convs: on_input
    num_outs: 3
  bbox_head: &id060
    type: RetinaHead
    num_classes: 5
    in_channels: 48
    stacked_convs: 2
    feat_channels: 48
    anchor_generator:
      type: AnchorGenerator
      octave_base_scale: 2
      scales_per_octave: 3
      ratios: [0.5, 1.0, 2.0]
      strides: [8, 16, 32]
    bbox_coder: *id029
    loss_cls: &id063 {type: FocalLoss, use_sigmoid: true, gamma: 2.0, alpha: 0.25, loss_weight: 1.0}
    loss_bbox: *id032
    norm_cfg: {type: GN, num_groups: 8}
  train_cfg: &id061
    assigner: {type: MaxIoUAssigner, pos_iou_thr: 0.5, neg_iou_thr: 0.4, min_pos_iou: 0, ignore_iof_thr: -1}
    sampler: {type: PseudoSampler}
    allowed_border: -1
    pos_weight: -1
    debug: false
  test_cfg: &id062
    nms_pre: 1000
    min_bbox_size: 0
    score_thr: 0.05
    nms: *id022
    max_per_img: 100
  base_type: RetinaNet
demo/greedy_cascade_rcnn.py:
  type: CascadeRCNN
  data_preprocessor: *id023
  backbone: *id046
  neck: *id047
  rpn_head:
    type: RPNHead
    in_channels: 32
    feat_channels: 32
    anchor_generator: *id048
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: *id042
  roi_head: *id053
  train_cfg: *id054
  test_cfg: &id058
    rpn: &id066
      nms_pre: 1000
      max_per_img: 1000
      nms: *id035
      min_bbox_size: 0
    rcnn: *id055
demo/greedy_faster_rcnn.py:
  type: FasterRCNN
  data_preprocessor: *id023
  backbone: *id046
  neck: *id047
  rpn_head:
    type: RPNHead
    in_channels: 32
    feat_channels: 32
    anchor_generator: *id048
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: *id032
  roi_head: *id056
  train_cfg: *id057
  test_cfg: *id058
demo/retinanet.py:
  type: RetinaNet
  data_preprocessor: *id023
  backbone: *id046
  neck: *id059
  bbox_head: *id060
  train_cfg: *id061
  test_cfg: *id062
fast_retinanet.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id011
  neck: &id064
    type: FPN
    in_channels: [256, 512, 1024, 2048]
    out_channels: 256
    start_level: 1
    add_extra_convs: on_input
    num_outs: 5
  bbox_head: &id065
    type: RetinaHead
    num_classes: 80
    in_channels: 256
    stacked_convs: 4
    feat_channels: 256
    anchor_generator:
      type: AnchorGenerator
      octave_base_scale: 4
      scales_per_octave: 3
      ratios: [0.5, 1.0, 2.0]
      strides: [8, 16, 32, 64, 128]
    bbox_coder: *id029
    loss_cls: *id063
    loss_bbox: *id032
  train_cfg: *id061
  test_cfg: *id062
  base_type: RetinaNet
fast_retinanet_r101.py:
  type: mmdet_asap.accelerated
  data_preprocessor: *id023
  backbone: *id027
  neck: *id064
  bbox_head: *id065
  train_cfg: *id061
  test_cfg: *id062
  base_type: RetinaNet
greedy_cascade_mask_rcnn.py:
  type: CascadeRCNN
  data_preprocessor: *id004
  backbone: *id011
  neck: *id006
  rpn_head: &id068
    type: RPNHead
    in_channels: 256
    feat_channels: 256
    anchor_generator: *id028
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: *id042
  roi_head: *id008
  train_cfg: *id009
  test_cfg: &id069
    rpn: *id066
    rcnn: *id067
greedy_cascade_mask_rcnn_r101.py:
  type: CascadeRCNN
  data_preprocessor: *id004
  backbone: *id027
  neck: *id006
  rpn_head: *id068
  roi_head: *id008
  train_cfg: *id009
  test_cfg: *id069
greedy_cascade_rcnn.py:
  type: CascadeRCNN
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id068
  roi_head: *id024
  train_cfg: *id025
  test_cfg: *id058
greedy_cascade_rcnn_r101.py:
  type: CascadeRCNN
  data_preprocessor: *id023
  backbone: *id027
  neck: *id006
  rpn_head: *id068
  roi_head: *id024
  train_cfg: *id025
  test_cfg: *id058
greedy_faster_rcnn.py:
  type: FasterRCNN
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: &id070
    type: RPNHead
    in_channels: 256
    feat_channels: 256
    anchor_generator: *id028
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: *id032
  roi_head: *id038
  train_cfg: *id039
  test_cfg: *id058
greedy_faster_rcnn_r101.py:
  type: FasterRCNN
  data_preprocessor: *id023
  backbone: *id027
  neck: *id006
  rpn_head: *id070
  roi_head: *id038
  train_cfg: *id039
  test_cfg: *id058
greedy_faster_rcnn_soft_nms.py:
  type: FasterRCNN
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id070
  roi_head: *id038
  train_cfg: *id039
  test_cfg:
    rpn: *id066
    rcnn: *id071
greedy_faster_rcnn_voc.py:
  type: FasterRCNN
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id070
  roi_head: *id072
  train_cfg: *id039
  test_cfg: *id058
greedy_rpn_15_anchors.py:
  type: RPN
  data_preprocessor: *id023
  backbone: *id073
  neck: *id074
  rpn_head:
    type: RPNHead
    in_channels: 128
    feat_channels: 128
    anchor_generator: *id075
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: *id032
    num_convs: 3
  train_cfg: *id076
  test_cfg:
    rpn: &id083
      nms_pre: 12000
      max_per_img: 300
      nms: *id035
      min_bbox_size: 0
rescoring/_base_/runtime.py: null
rescoring/attention.py: {type: ContextualRescorer, rnn: null, bidirectional: true, attention: true, hidden_size: 128,
  num_layers: 3, shuffle: 0.75}
rescoring/bigru.py: {type: ContextualRescorer, rnn: GRU, bidirectional: true, attention: false, hidden_size: 256,
  num_layers: 3, shuffle: 0.75}
rescoring/bigru_attention.py: {type: ContextualRescorer, rnn: GRU, bidirectional: true, attention: true,
  hidden_size: 256, num_layers: 3, shuffle: 0.75}
rescoring/bilstm.py: {type: ContextualRescorer, rnn: LSTM, bidirectional: true, attention: false, hidden_size: 256,
  num_layers: 3, shuffle: 0.75}
rescoring/bilstm_attention.py: {type: ContextualRescorer, rnn: LSTM, bidirectional: true, attention: true,
  hidden_size: 256, num_layers: 3, shuffle: 0.75}
rescoring/gru.py: {type: ContextualRescorer, rnn: GRU, bidirectional: false, attention: false, hidden_size: 256,
  num_layers: 3, shuffle: 0.75}
rescoring/gru_attention.py: {type: ContextualRescorer, rnn: GRU, bidirectional: false, attention: true,
  hidden_size: 256, num_layers: 3, shuffle: 0.75}
rescoring/lstm.py: {type: ContextualRescorer, rnn: LSTM, bidirectional: false, attention: false, hidden_size: 256,
  num_layers: 3, shuffle: 0.75}
rescoring/lstm_attention.py: {type: ContextualRescorer, rnn: LSTM, bidirectional: false, attention: true,
  hidden_size: 256, num_layers: 3, shuffle: 0.75}
rescoring/pairwise.py: {type: PairwiseRescorer, hidden_size: 64, dropout: 0.2, class_dropout: 0.3}
retinanet.py:
  type: RetinaNet
  data_preprocessor: *id023
  backbone: *id011
  neck: *id064
  bbox_head: *id065
  train_cfg: *id061
  test_cfg: *id062
retinanet_r101.py:
  type: RetinaNet
  data_preprocessor: *id023
  backbone: *id027
  neck: *id064
  bbox_head: *id065
  train_cfg: *id061
  test_cfg: *id062
two_scale/asap_faster_rcnn.py:
  type: mmdet_asap.two_scale
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id037
  roi_head: *id038
  train_cfg: *id039
  test_cfg: *id026
  base_type: FasterRCNN
  detector_type: mmdet_asap.accelerated
two_scale/asap_faster_rcnn_15_anchors.py:
  type: mmdet_asap.two_scale
  data_preprocessor: *id023
  backbone: &id079
    type: ResNet
    depth: 50
    num_stages: 4
    out_indices: [3]
    frozen_stages: 1
    norm_cfg: *id005
    norm_eval: true
    style: pytorch
    init_cfg: *id040
    strides: [1, 2, 2, 1]
    dilations: [1, 1, 1, 2]
  neck: &id080
    type: ChannelMapper
    in_channels: [2048]
    out_channels: 256
  rpn_head:
    type: mmdet_asap.ASAPRPNHead
    in_channels: 256
    feat_channels: 256
    anchor_generator: *id075
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: *id032
  roi_head: &id081
    type: StandardRoIHead
    bbox_roi_extractor:
      type: SingleRoIExtractor
      roi_layer: *id077
      out_channels: 256
      featmap_strides: [16]
    bbox_head:
      type: Shared2FCBBoxHead
      in_channels: 256
      fc_out_channels: 1024
      roi_feat_size: 7
      num_classes: 80
      bbox_coder: *id031
      reg_class_agnostic: true
      loss_cls: *id001
      loss_bbox: *id032
  train_cfg: &id082
    rpn: *id050
    rpn_proposal:
      nms_pre: 12000
      max_per_img: 2000
      nms: *id035
      min_bbox_size: 0
    rcnn: *id036
  test_cfg:
    rpn: *id078
    rcnn: *id055
  detector_type: mmdet_asap.accelerated
  base_type: FasterRCNN
two_scale/greedy_faster_rcnn.py:
  type: mmdet_asap.two_scale
  data_preprocessor: *id023
  backbone: *id011
  neck: *id006
  rpn_head: *id070
  roi_head: *id038
  train_cfg: *id039
  test_cfg: *id058
  detector_type: FasterRCNN
two_scale/greedy_faster_rcnn_15_anchors.py:
  type: mmdet_asap.two_scale
  data_preprocessor: *id023
  backbone: *id079
  neck: *id080
  rpn_head:
    type: RPNHead
    in_channels: 256
    feat_channels: 256
    anchor_generator: *id075
    bbox_coder: *id029
    loss_cls: *id030
    loss_bbox: *id032
  roi_head: *id081
  train_cfg: *id082
  test_cfg:
    rpn: *id083
    rcnn: *id055
  detector_type: FasterRCNN
