# Written with commit 31329ec.
names:
  mmdet_asap.ASAPHook:
    bases: [Hook]
    ():
      gamma: {position: 0, keyword: true, default: None}
      network: {position: 1, keyword: true, default: None}
      rescorer: {position: 2, keyword: true, default: None}
      sort_rescored: {position: 3, keyword: true, default: 'False'}
      final_score_thr: {position: 4, keyword: true, default: None}
  mmdet_asap.ASAPNMS:
    bases: []
    ():
      iou_threshold: {position: 0, keyword: true, default: '0.7'}
      gamma: {position: 1, keyword: true, default: '0.3'}
      strided_above: {position: 2, keyword: true, default: None}
  mmdet_asap.ASAPRPNHead:
    bases: [RPNHead]
    ():
      '*': {}
      '**': {}
  mmdet_asap.MaxPoolNMS:
    bases: []
    ():
      alpha: {position: 0, keyword: true, default: '0.3'}
      multi_scale: {position: 1, keyword: true, default: 'False'}
      iou_threshold: {position: 2, keyword: true, default: None}
  mmdet_asap.accelerate:
    model: {position: 0, keyword: true, required: true}
    gamma: {position: 1, keyword: true, default: None}
    network: {position: 2, keyword: true, default: None}
  mmdet_asap.accelerated:
    base_type: {position: 0, keyword: true, default: None}
    gamma: {position: 1, keyword: true, default: None}
    rescorer: {position: 2, keyword: true, default: None}
    network: {position: 3, keyword: true, default: None}
    sort_rescored: {position: 4, keyword: true, default: 'False'}
    final_score_thr: {position: 5, keyword: true, default: None}
    '**': {}
  mmdet_asap.config:
    name: {position: 0, keyword: true, required: true}
  mmdet_asap.merge_results_by_nms:
    results: {position: 0, keyword: true, required: true}
    offsets: {position: 1, keyword: true, required: true}
    src_image_shape: {position: 2, keyword: true, required: true}
    nms_cfg: {position: 3, keyword: true, required: true}
  mmdet_asap.two_scale:
    detector_type: {position: 0, keyword: true, required: true}
    zooms: {position: 1, keyword: true, default: '(1.0, 0.6)'}
    valid_ranges: {position: 2, keyword: true, default: '((0, 180), (75, None))'}
    merge_nms: {position: 3, keyword: true, default: None}
    max_per_img: {position: 4, keyword: true, default: '100'}
    rescorer: {position: 5, keyword: true, default: None}
    sort_rescored: {position: 6, keyword: true, default: 'False'}
    final_score_thr: {position: 7, keyword: true, default: None}
    '**': {}
  mmdet_asap.ops.asap_nms:
    boxes: {position: 0, keyword: true, required: true}
    scores: {position: 1, keyword: true, required: true}
    anchor_ids: {position: 2, keyword: true, required: true}
    tables: {position: 3, keyword: true, required: true}
    map_sizes: {position: 4, keyword: true, required: true}
    iou_threshold: {position: 5, keyword: true, default: '0.7'}
    max_num: {position: 6, keyword: true, default: '-1'}
  mmdet_asap.ops.batched_nms:
    boxes: {position: 0, keyword: true, required: true}
    scores: {position: 1, keyword: true, required: true}
    idxs: {position: 2, keyword: true, required: true}
    nms_cfg: {position: 3, keyword: true, required: true}
    class_agnostic: {position: 4, keyword: true, default: 'False'}
    max_num: {keyword: true, default: '-1'}
  mmdet_asap.ops.multiclass_nms:
    multi_bboxes: {position: 0, keyword: true, required: true}
    multi_scores: {position: 1, keyword: true, required: true}
    score_thr: {position: 2, keyword: true, required: true}
    nms_cfg: {position: 3, keyword: true, required: true}
    max_num: {position: 4, keyword: true, default: '-1'}
    score_factors: {position: 5, keyword: true, default: None}
    return_inds: {position: 6, keyword: true, default: 'False'}
    box_dim: {position: 7, keyword: true, default: '4'}
  mmdet_asap.ops.neighbor_table:
    base_anchors: {position: 0, keyword: true, required: true}
    stride: {position: 1, keyword: true, required: true}
    gamma: {position: 2, keyword: true, required: true}
    strided_above: {position: 3, keyword: true, default: None}
  mmdet_asap.ops.nms:
    boxes: {position: 0, keyword: true, required: true}
    scores: {position: 1, keyword: true, required: true}
    iou_threshold: {position: 2, keyword: true, default: None}
    offset: {position: 3, keyword: true, default: '0'}
    score_threshold: {position: 4, keyword: true, default: '0'}
    max_num: {position: 5, keyword: true, default: '-1'}
    iou_thr: {keyword: true, default: None}
    overlap: {keyword: true, default: '''iou'''}
    merge: {keyword: true, default: 'False'}
  mmdet_asap.ops.paste_masks:
    masks: {position: 0, keyword: true, required: true}
    boxes: {position: 1, keyword: true, required: true}
    image_size: {position: 2, keyword: true, required: true}
    threshold: {position: 3, keyword: true, default: '0.5'}
  mmdet_asap.ops.paste_masks_rle:
    masks: {position: 0, keyword: true, required: true}
    boxes: {position: 1, keyword: true, required: true}
    image_size: {position: 2, keyword: true, required: true}
    threshold: {position: 3, keyword: true, default: '0.5'}
  mmdet_asap.ops.roi_align:
    maps: {position: 0, keyword: true, required: true}
    rois: {position: 1, keyword: true, required: true}
    strides: {position: 2, keyword: true, required: true}
    output_size: {position: 3, keyword: true, default: '7'}
    sampling_ratio: {position: 4, keyword: true, default: '0'}
    aligned: {position: 5, keyword: true, default: 'True'}
    finest_scale: {position: 6, keyword: true, default: '56'}
    roi_scale_factor: {keyword: true, default: None}
    channels_last: {keyword: true, default: 'False'}
    dtype: {keyword: true, default: torch.float32}
    out: {keyword: true, default: None}
  mmdet_asap.ops.rpn_proposals:
    cls_scores: {position: 0, keyword: true, required: true}
    bbox_preds: {position: 1, keyword: true, required: true}
    tables: {position: 2, keyword: true, required: true}
    img_shapes: {position: 3, keyword: true, required: true}
    nms_pre: {keyword: true, default: '1000'}
    max_per_img: {keyword: true, default: '1000'}
    iou_threshold: {keyword: true, default: '0.7'}
    min_bbox_size: {keyword: true, default: '0'}
    means: {keyword: true, default: '(0.0, 0.0, 0.0, 0.0)'}
    stds: {keyword: true, default: '(1.0, 1.0, 1.0, 1.0)'}
    scale_factors: {keyword: true, default: None}
    log_ratio_range: {keyword: true, default: '(-4.135166556742356, 4.135166556742356)'}
  mmdet_asap.ops.select:
    maps: {position: 0, keyword: true, required: true}
    k: {position: 1, keyword: true, required: true}
    threshold: {position: 2, keyword: true, default: -inf}
  mmdet_asap.ops.soft_nms:
    boxes: {position: 0, keyword: true, required: true}
    scores: {position: 1, keyword: true, required: true}
    iou_threshold: {position: 2, keyword: true, default: '0.3'}
    sigma: {position: 3, keyword: true, default: '0.5'}
    min_score: {position: 4, keyword: true, default: '0.001'}
    method: {position: 5, keyword: true, default: '''linear'''}
    offset: {position: 6, keyword: true, default: '0'}
    max_num: {position: 7, keyword: true, default: '-1'}
    iou_thr: {keyword: true, default: None}
  mmdet_asap.stages.BoxSettings:
    bases: []
    ():
      nms: {position: 0, keyword: true, required: true}
      coder: {position: 1, keyword: true, default: DeltaCoder}
      score_threshold: {position: 2, keyword: true, default: '0.05'}
      limit: {position: 3, keyword: true, default: '100'}
      min_size: {position: 4, keyword: true, default: '-1'}
      class_agnostic: {position: 5, keyword: true, default: 'False'}
      background_first: {position: 6, keyword: true, default: 'False'}
      activation: {position: 7, keyword: true, default: None}
  mmdet_asap.stages.CellCoder:
    bases: []
    (): {}
  mmdet_asap.stages.CornerCoder:
    bases: []
    (): {}
  mmdet_asap.stages.DeltaCoder:
    bases: []
    ():
      means: {position: 0, keyword: true, default: '(0.0, 0.0, 0.0, 0.0)'}
  mmdet_asap.stages.DenseSettings:
    bases: []
    ():
      levels: {position: 0, keyword: true, required: true}
      channels: {position: 1, keyword: true, required: true}
      nms: {position: 2, keyword: true, required: true}
      coder: {position: 3, keyword: true, default: DeltaCoder}
      activation: {position: 4, keyword: true, default: '''sigmoid'''}
      score_threshold: {position: 5, keyword: true, default: '0.05'}
      candidates: {position: 6, keyword: true, default: '1000'}
      top_k_per: {position: 7, keyword: true, default: '''level'''}
      limit: {position: 8, keyword: true, default: '100'}
      min_size: {position: 9, keyword: true, default: '-1'}
      class_agnostic: {position: 10, keyword: true, default: 'False'}
      background_first: {position: 11, keyword: true, default: 'False'}
  mmdet_asap.stages.DistanceCoder:
    bases: []
    (): {}
  mmdet_asap.stages.DistributionCoder:
    bases: []
    ():
      steps: {position: 0, keyword: true, required: true}
      coder: {position: 1, keyword: true, default: DistanceCoder}
  mmdet_asap.stages.HostCoder:
    bases: []
    ():
      function: {position: 0, keyword: true, required: true}
  mmdet_asap.stages.dense_detections:
    class_maps: {position: 0, keyword: true, required: true}
    box_maps: {position: 1, keyword: true, required: true}
    image_sizes: {position: 2, keyword: true, required: true}
    settings: {position: 3, keyword: true, required: true}
    scales: {position: 4, keyword: true, default: None}
    factor_maps: {position: 5, keyword: true, default: None}
  mmdet_asap.stages.final_boxes:
    rois: {position: 0, keyword: true, required: true}
    logits: {position: 1, keyword: true, required: true}
    deltas: {position: 2, keyword: true, required: true}
    image_sizes: {position: 3, keyword: true, required: true}
    settings: {position: 4, keyword: true, required: true}
    scales: {position: 5, keyword: true, default: None}
    counts: {position: 6, keyword: true, default: None}
  mmdet_asap.stages.per_image:
    counts: {position: 0, keyword: true, required: true}
    '*': {}
  mmdet_asap.stages.point_level:
    stride: {position: 0, keyword: true, required: true}
    offset: {position: 1, keyword: true, default: '0.5'}
  mmdet_asap.stages.read_rule:
    nms_cfg: {position: 0, keyword: true, required: true}
  mmdet_asap.rescoring.attach_rescorer:
    detector: {position: 0, keyword: true, required: true}
    path: {position: 1, keyword: true, required: true}
    sort: {position: 2, keyword: true, default: 'False'}
  mmdet_asap.rescoring.attach_thresholds:
    detector: {position: 0, keyword: true, required: true}
    score_thr: {position: 1, keyword: true, required: true}
  mmdet_asap.export.load:
    path: {position: 0, keyword: true, required: true}
    runtime: {position: 1, keyword: true, default: None}
    threads: {position: 2, keyword: true, default: None}
  mmdet_asap.errors.InputError:
    bases: [ValueError]
  mmdet_asap.demo.checkpoint:
    model: {position: 0, keyword: true, required: true}
  mmdet_asap.demo.data_root: {}
  modules: [mmdet_asap.engine.allow_list]
schemas:
  asap_nms:
    returns: Tensor, Tensor, Tensor
    boxes: {type: Tensor, position: 0, required: true}
    scores: {type: Tensor, position: 1, required: true}
    anchor_ids: {type: Tensor, position: 2, required: true}
    tables: {type: 'List[Tensor]', position: 3, required: true}
    map_sizes: {type: 'List[int]', position: 4, required: true}
    iou_threshold: {type: float, position: 5, required: true}
    max_num: {type: int, position: 6, required: true}
  box_detections:
    returns: Tensor, Tensor, Tensor, Tensor
    rois: {type: 'List[Tensor]', position: 0, required: true}
    logits: {type: 'List[Tensor]', position: 1, required: true}
    deltas: {type: 'List[Tensor]', position: 2, required: true}
    frames: {type: 'List[float]', position: 3, required: true}
    frame_rows: {type: 'Optional[Tensor]', position: 4, required: true}
    activation: {type: int, position: 5, required: true}
    background_first: {type: bool, position: 6, required: true}
    coder: {type: 'List[float]', position: 7, required: true}
    score_thr: {type: float, position: 8, required: true}
    min_size: {type: float, position: 9, required: true}
    class_agnostic: {type: bool, position: 10, required: true}
    method: {type: int, position: 11, required: true}
    iou_threshold: {type: float, position: 12, required: true}
    sigma: {type: float, position: 13, required: true}
    min_score: {type: float, position: 14, required: true}
    offset: {type: int, position: 15, required: true}
    score_threshold: {type: float, position: 16, required: true}
    max_num: {type: int, position: 17, required: true}
    class_ious: {type: 'List[float]', position: 18, default: '[]'}
    class_score_thrs: {type: 'List[float]', position: 19, default: '[]'}
  dense_detections:
    returns: Tensor, Tensor, Tensor, Tensor
    class_maps: {type: 'List[Tensor]', position: 0, required: true}
    box_maps: {type: 'List[Tensor]', position: 1, required: true}
    factor_maps: {type: 'List[Tensor]', position: 2, required: true}
    per_cell: {type: 'List[int]', position: 3, required: true}
    strides: {type: 'List[float]', position: 4, required: true}
    templates: {type: 'List[float]', position: 5, required: true}
    channels: {type: int, position: 6, required: true}
    coding: {type: int, position: 7, required: true}
    steps: {type: 'Optional[Tensor]', position: 8, required: true}
    per_prior: {type: bool, position: 9, required: true}
    level_quota: {type: int, position: 10, required: true}
    class_quota: {type: int, position: 11, required: true}
    frames: {type: 'List[float]', position: 12, required: true}
    frame_rows: {type: 'Optional[Tensor]', position: 13, required: true}
    activation: {type: int, position: 14, required: true}
    background_first: {type: bool, position: 15, required: true}
    coder: {type: 'List[float]', position: 16, required: true}
    score_thr: {type: float, position: 17, required: true}
    min_size: {type: float, position: 18, required: true}
    class_agnostic: {type: bool, position: 19, required: true}
    method: {type: int, position: 20, required: true}
    iou_threshold: {type: float, position: 21, required: true}
    sigma: {type: float, position: 22, required: true}
    min_score: {type: float, position: 23, required: true}
    offset: {type: int, position: 24, required: true}
    score_threshold: {type: float, position: 25, required: true}
    max_num: {type: int, position: 26, required: true}
    class_ious: {type: 'List[float]', position: 27, default: '[]'}
    class_score_thrs: {type: 'List[float]', position: 28, default: '[]'}
  maxpool:
    returns: Tensor
    logits: {type: Tensor, position: 0, required: true}
    windows: {type: Tensor, position: 1, required: true}
  multiclass_nms:
    returns: Tensor, Tensor, Tensor
    boxes: {type: Tensor, position: 0, required: true}
    scores: {type: Tensor, position: 1, required: true}
    factors: {type: 'Optional[Tensor]', position: 2, required: true}
    score_thr: {type: float, position: 3, required: true}
    class_agnostic: {type: bool, position: 4, required: true}
    method: {type: int, position: 5, required: true}
    iou_threshold: {type: float, position: 6, required: true}
    sigma: {type: float, position: 7, required: true}
    min_score: {type: float, position: 8, required: true}
    offset: {type: int, position: 9, required: true}
    score_threshold: {type: float, position: 10, required: true}
    max_num: {type: int, position: 11, required: true}
    class_ious: {type: 'List[float]', position: 12, default: '[]'}
  nms:
    returns: Tensor, Tensor, Tensor
    boxes: {type: Tensor, position: 0, required: true}
    scores: {type: Tensor, position: 1, required: true}
    labels: {type: 'Optional[Tensor]', position: 2, required: true}
    method: {type: int, position: 3, required: true}
    iou_threshold: {type: float, position: 4, required: true}
    sigma: {type: float, position: 5, required: true}
    min_score: {type: float, position: 6, required: true}
    offset: {type: int, position: 7, required: true}
    score_threshold: {type: float, position: 8, required: true}
    max_num: {type: int, position: 9, required: true}
    class_ious: {type: 'List[float]', position: 10, default: '[]'}
  paste_masks:
    returns: Tensor
    masks: {type: Tensor, position: 0, required: true}
    boxes: {type: Tensor, position: 1, required: true}
    height: {type: int, position: 2, required: true}
    width: {type: int, position: 3, required: true}
    threshold: {type: float, position: 4, required: true}
  roi_align:
    returns: Tensor
    maps: {type: 'List[Tensor]', position: 0, required: true}
    rois: {type: Tensor, position: 1, required: true}
    strides: {type: 'List[float]', position: 2, required: true}
    height: {type: int, position: 3, required: true}
    width: {type: int, position: 4, required: true}
    sampling_ratio: {type: int, position: 5, required: true}
    aligned: {type: bool, position: 6, required: true}
    finest_scale: {type: float, position: 7, required: true}
    roi_scale_factor: {type: 'Optional[float]', position: 8, required: true}
    channels_last: {type: bool, position: 9, required: true}
    bfloat16: {type: bool, position: 10, required: true}
  rpn_proposals:
    returns: Tensor, Tensor, Tensor, Tensor
    logits: {type: 'List[Tensor]', position: 0, required: true}
    deltas: {type: 'List[Tensor]', position: 1, required: true}
    tables: {type: 'List[Tensor]', position: 2, required: true}
    frames: {type: 'List[float]', position: 3, required: true}
    coder: {type: 'List[float]', position: 4, required: true}
    nms_pre: {type: int, position: 5, required: true}
    max_per_img: {type: int, position: 6, required: true}
    iou_threshold: {type: float, position: 7, required: true}
    min_size: {type: float, position: 8, required: true}
    frame_rows: {type: 'Optional[Tensor]', position: 9, default: None}
  select:
    returns: Tensor, Tensor, Tensor
    maps: {type: 'List[Tensor]', position: 0, required: true}
    k: {type: int, position: 1, required: true}
    threshold: {type: float, position: 2, required: true}
registries:
  mmdet.MODELS: [ASAPNMS, ASAPRPNHead, MaxPoolNMS, accelerated]
  mmdet.HOOKS: [ASAPHook]
commands:
  mmdet-asap:
    argument 1:
      values: [1]
      required: true
      choices: [setup, demo, test, train, export, benchmark, kernels, rescore, thresholds]
  mmdet-asap setup:
    --rebuild-mmcv:
      values: [0]
      default: 'False'
      alone: 'True'
    --ops-only:
      values: [0]
      default: 'False'
      alone: 'True'
  mmdet-asap demo:
    --gamma:
      values: [1]
      default: '0.3'
    --images:
      values: [1]
      default: '50'
    --work-dir:
      values: [1]
      default: '''work_dirs/demo'''
  mmdet-asap test:
    -h:
      values: [0]
    --help:
      values: [0]
    argument 1:
      values: [1]
      required: true
    --data-root:
      values: [1]
      default: None
    --work-dir:
      values: [1]
      default: None
    --cfg-options:
      values: [1, many]
      default: '[]'
    --launcher:
      values: [1]
      default: '''none'''
      choices: [none, pytorch, slurm, mpi]
    --local_rank:
      values: [1]
      default: '0'
    --local-rank:
      values: [1]
      default: '0'
    argument 2:
      values: [0, 1]
      default: None
    --runtime:
      values: [1]
      default: None
    --out:
      values: [1]
      default: None
    --show:
      values: [0]
      default: 'False'
      alone: 'True'
    --show-dir:
      values: [1]
      default: None
    --wait-time:
      values: [1]
      default: '2'
    --tta:
      values: [0]
      default: 'False'
      alone: 'True'
  mmdet-asap train:
    -h:
      values: [0]
    --help:
      values: [0]
    argument 1:
      values: [1]
      required: true
    --data-root:
      values: [1]
      default: None
    --work-dir:
      values: [1]
      default: None
    --cfg-options:
      values: [1, many]
      default: '[]'
    --launcher:
      values: [1]
      default: '''none'''
      choices: [none, pytorch, slurm, mpi]
    --local_rank:
      values: [1]
      default: '0'
    --local-rank:
      values: [1]
      default: '0'
    --amp:
      values: [0]
      default: 'False'
      alone: 'True'
    --auto-scale-lr:
      values: [0]
      default: 'False'
      alone: 'True'
    --resume:
      values: [0, 1]
      default: None
      alone: '''auto'''
  mmdet-asap export:
    argument 1:
      values: [1]
      required: true
    argument 2:
      values: [0, 1]
      default: None
    --out:
      values: [1]
      required: true
    --size:
      values: [2]
      default: None
    --exact-nms:
      values: [0]
      default: 'False'
      alone: 'True'
    --images:
      values: [1]
      default: None
    --data-root:
      values: [1]
      default: None
    --cfg-options:
      values: [1, many]
      default: '[]'
  mmdet-asap benchmark:
    argument 1:
      values: [1]
      required: true
      choices: [fps, sweep, nms]
  mmdet-asap benchmark fps:
    argument 1:
      values: [0, 1, many]
      default: None
    --checkpoints:
      values: [1, many]
      default: '[]'
    --checkpoint:
      values: [1, many]
      default: '[]'
    --data-root:
      values: [1]
      default: None
    --images:
      values: [1]
      default: None
    --device:
      values: [1]
      default: None
    --threads:
      values: [1]
      default: None
    --max-iter:
      values: [1]
      default: '100'
    --work-dir:
      values: [1]
      default: '''work_dirs/benchmark'''
    --cfg-options:
      values: [1, many]
      default: '[]'
    --log-interval:
      values: [1]
      default: '50'
    --gamma:
      values: [1]
      default: None
    --repeat-num:
      values: [1]
      default: '1'
    --num-warmup:
      values: [1]
      default: '2'
    --compare:
      values: [0]
      default: 'False'
      alone: 'True'
    --fuse-conv-bn:
      values: [0]
      default: 'False'
      alone: 'True'
    --exported:
      values: [1, many]
      default: None
    --networks:
      values: [0, 1, many]
      default: '[''fp32'', ''bf16'']'
      choices: [fp32, bf16]
    --annotations:
      values: [1]
      default: None
    --task:
      values: [1]
      default: None
      choices: [inference]
  mmdet-asap benchmark sweep:
    argument 1:
      values: [0, 1, many]
      default: None
    --checkpoints:
      values: [1, many]
      default: '[]'
    --checkpoint:
      values: [1, many]
      default: '[]'
    --data-root:
      values: [1]
      default: None
    --images:
      values: [1]
      default: None
    --device:
      values: [1]
      default: None
    --threads:
      values: [1]
      default: None
    --max-iter:
      values: [1]
      default: '100'
    --work-dir:
      values: [1]
      default: '''work_dirs/benchmark'''
    --cfg-options:
      values: [1, many]
      default: '[]'
    --log-interval:
      values: [1]
      default: '50'
    --gammas:
      values: [1, many]
      default: '[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]'
    --kept:
      values: [0, 1, many]
      default: '[100, 300]'
    --strided-above:
      values: [1]
      default: '20'
    --alphas:
      values: [0, 1, many]
      default: '[0.3]'
    --max-ap-loss:
      values: [1]
      default: '0.2'
    --min-agreement:
      values: [1]
      default: '95'
  mmdet-asap benchmark nms:
    argument 1:
      values: [0, 1, many]
      default: None
    --checkpoints:
      values: [1, many]
      default: '[]'
    --checkpoint:
      values: [1, many]
      default: '[]'
    --data-root:
      values: [1]
      default: None
    --images:
      values: [1]
      default: None
    --device:
      values: [1]
      default: None
    --threads:
      values: [1]
      default: '1'
    --max-iter:
      values: [1]
      default: '8'
    --work-dir:
      values: [1]
      default: '''work_dirs/benchmark'''
    --cfg-options:
      values: [1, many]
      default: '[]'
    --parts:
      values: [1, many]
      default: '[''proposals'', ''detections'', ''boxes'', ''kept'', ''classes'', ''ops'', ''threads'',
        ''scattered'']'
      choices: [proposals, detections, boxes, kept, classes, ops, threads, scattered, heads, pooling,
        masks, growth, tiles]
    --gamma:
      values: [1]
      default: '0.3'
    --repeat-num:
      values: [1]
      default: '5'
    --sizes:
      values: [1, many]
      default: '[10, 100, 1000, 12000, 100000]'
    --classes:
      values: [1, many]
      default: '[20, 80, 365, 1203]'
    --no-peers:
      values: [0]
      default: 'False'
      alone: 'True'
  mmdet-asap kernels:
    --device:
      values: [1]
      default: '''cuda'''
    --out:
      values: [1]
      default: '''work_dirs/kernels.md'''
    --seconds:
      values: [1]
      default: '0.3'
    --boxes:
      values: [0, 1, many]
      default: '[2000, 20000, 100000]'
  mmdet-asap rescore:
    argument 1:
      values: [1]
      required: true
      choices: [train, apply, report]
  mmdet-asap rescore train:
    --detections:
      values: [1]
      required: true
    --annotations:
      values: [1]
      required: true
    --val-annotations:
      values: [1]
      required: true
    --val-detections:
      values: [1]
      default: None
    --work-dir:
      values: [1]
      required: true
    --config:
      values: [1]
      default: '''rescoring/pairwise.py'''
    --cfg-options:
      values: [1, many]
      default: '[]'
    --resume:
      values: [0, 1]
      default: None
      alone: '''auto'''
    --launcher:
      values: [1]
      default: None
      choices: [none, pytorch, slurm, mpi]
  mmdet-asap rescore apply:
    argument 1:
      values: [1]
      required: true
    --detections:
      values: [1]
      required: true
    --annotations:
      values: [1]
      required: true
    --out:
      values: [1]
      required: true
  mmdet-asap rescore report:
    argument 1:
      values: [1]
      required: true
    --detections:
      values: [1]
      required: true
    --annotations:
      values: [1]
      required: true
    --work-dir:
      values: [1]
      required: true
    --image-root:
      values: [1]
      default: None
    --top:
      values: [1]
      default: '16'
  mmdet-asap thresholds:
    --detections:
      values: [1]
      required: true
    --annotations:
      values: [1]
      required: true
    --precision:
      values: [1]
      default: None
    --iou:
      values: [1]
      default: '0.5'
    --min-objects:
      values: [1]
      default: '20'
    --classes:
      values: [1, many]
      default: None
    --work-dir:
      values: [1]
      default: '''work_dirs/thresholds'''
  python -m mmdet_asap.demo.export:
    argument 1:
      values: [1]
      required: true
    argument 2:
      values: [1]
      required: true
  tools/benchmark.py: {runs: mmdet-asap benchmark}
  tools/rescore.py: {runs: mmdet-asap rescore}
  tools/survey.py:
    argument 1:
      values: [0, 1]
      default: '''**/*.py'''
    --out:
      values: [1]
      default: None
  tools/test.py: {runs: mmdet-asap test}
  tools/train.py: {runs: mmdet-asap train}
  scripts: [tools/dist_test.sh, tools/dist_train.sh]
  make: [demo, test, lint, setup, test-old-stack, test-onedl]
variables: [MMDET_ASAP_CACHE, MMDET_ASAP_CUDA, XDG_CACHE_HOME, CXX, MAX_JOBS, FORCE_CUDA, CUDA_HOME, TORCH_CUDA_ARCH_LIST,
  NNODES, NODE_RANK, MASTER_ADDR, PORT, PYTHON]
