# Written by ../make.py with commit 5bc62d6.
names:
  mmdet_asap.ASAPHook:
    bases: [Hook]
    ():
      self: {position: 0, keyword: true, required: true}
      gamma: {position: 1, keyword: true, default: None}
    .before_run:
      self: {position: 0, keyword: true, required: true}
      runner: {position: 1, keyword: true, required: true}
    .priority: '''VERY_HIGH'''
    attributes: [gamma]
  mmdet_asap.ASAPNMS:
    bases: [ProposalNMS]
    ():
      self: {position: 0, keyword: true, required: true}
      iou_threshold: {position: 1, keyword: true, default: '0.7'}
      gamma: {position: 2, keyword: true, default: '0.3'}
      strided_above: {position: 3, keyword: true, default: None}
    .prefilter:
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
    .table:
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
  mmdet_asap.ASAPRPNHead:
    bases: [RPNHead]
    ():
      self: {position: 0, keyword: true, required: true}
      '*': {}
      '**': {}
    .predict_by_feat:
      self: {position: 0, keyword: true, required: true}
      cls_scores: {position: 1, keyword: true, required: true}
      bbox_preds: {position: 2, keyword: true, required: true}
      score_factors: {position: 3, keyword: true, default: None}
      batch_img_metas: {position: 4, keyword: true, default: ()}
      cfg: {position: 5, keyword: true, default: None}
      rescale: {position: 6, keyword: true, default: 'False'}
      with_nms: {position: 7, keyword: true, default: 'True'}
  mmdet_asap.MaxPoolNMS:
    bases: [ProposalNMS]
    ():
      self: {position: 0, keyword: true, required: true}
      alpha: {position: 1, keyword: true, default: '0.3'}
      multi_scale: {position: 2, keyword: true, default: 'False'}
      iou_threshold: {position: 3, keyword: true, default: None}
    .prefilter:
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
    .table:
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
  mmdet_asap.accelerate:
    model: {position: 0, keyword: true, required: true}
    gamma: {position: 1, keyword: true, default: None}
  mmdet_asap.accelerated:
    base_type: {position: 0, keyword: true, default: None}
    gamma: {position: 1, keyword: true, default: None}
    rescorer: {position: 2, keyword: true, default: None}
    '**': {}
  mmdet_asap.config:
    name: {position: 0, keyword: true, required: true}
  mmdet_asap.two_scale:
    detector_type: {position: 0, keyword: true, required: true}
    zooms: {position: 1, keyword: true, default: '(1.0, 0.6)'}
    valid_ranges: {position: 2, keyword: true, default: '((0, 180), (75, None))'}
    merge_nms: {position: 3, keyword: true, default: None}
    max_per_img: {position: 4, keyword: true, default: '100'}
    rescorer: {position: 5, keyword: true, default: None}
    '**': {}
  mmdet_asap.ops.NeighborTable:
    bases: []
    ():
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
      gamma: {position: 3, keyword: true, required: true}
      steps: {position: 4, keyword: true, required: true}
    .words:
      self: {position: 0, keyword: true, required: true}
      like: {position: 1, keyword: true, required: true}
    attributes: [base_anchors, stride, gamma, steps, counts]
  mmdet_asap.ops.Proposals:
    bases: [tuple]
    fields: boxes, scores, anchor_ids, counts
  mmdet_asap.ops.Selection:
    bases: [tuple]
    fields: values, indices, counts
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
  mmdet_asap.models.ASAPNMS:
    bases: [ProposalNMS]
    ():
      self: {position: 0, keyword: true, required: true}
      iou_threshold: {position: 1, keyword: true, default: '0.7'}
      gamma: {position: 2, keyword: true, default: '0.3'}
      strided_above: {position: 3, keyword: true, default: None}
    .prefilter:
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
    .table:
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
    attributes: [iou_threshold, gamma, strided_above]
  mmdet_asap.models.ASAPRPNHead:
    bases: [RPNHead]
    ():
      self: {position: 0, keyword: true, required: true}
      '*': {}
      '**': {}
    .predict_by_feat:
      self: {position: 0, keyword: true, required: true}
      cls_scores: {position: 1, keyword: true, required: true}
      bbox_preds: {position: 2, keyword: true, required: true}
      score_factors: {position: 3, keyword: true, default: None}
      batch_img_metas: {position: 4, keyword: true, default: ()}
      cfg: {position: 5, keyword: true, default: None}
      rescale: {position: 6, keyword: true, default: 'False'}
      with_nms: {position: 7, keyword: true, default: 'True'}
  mmdet_asap.models.MaxPoolNMS:
    bases: [ProposalNMS]
    ():
      self: {position: 0, keyword: true, required: true}
      alpha: {position: 1, keyword: true, default: '0.3'}
      multi_scale: {position: 2, keyword: true, default: 'False'}
      iou_threshold: {position: 3, keyword: true, default: None}
    .prefilter:
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
    .table:
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
    attributes: [iou_threshold, alpha, multi_scale]
  mmdet_asap.models.ProposalNMS:
    bases: []
    ():
      self: {position: 0, keyword: true, required: true}
      iou_threshold: {position: 1, keyword: true, default: '0.7'}
    .prefilter:
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
    .table:
      self: {position: 0, keyword: true, required: true}
      base_anchors: {position: 1, keyword: true, required: true}
      stride: {position: 2, keyword: true, required: true}
    attributes: [iou_threshold]
  mmdet_asap.models.accelerate:
    model: {position: 0, keyword: true, required: true}
    gamma: {position: 1, keyword: true, default: None}
  mmdet_asap.models.accelerated:
    base_type: {position: 0, keyword: true, default: None}
    gamma: {position: 1, keyword: true, default: None}
    rescorer: {position: 2, keyword: true, default: None}
    '**': {}
  mmdet_asap.rescoring.ContextualRescorer:
    bases: [BaseModel]
    ():
      self: {position: 0, keyword: true, required: true}
      num_classes: {position: 1, keyword: true, required: true}
      rnn: {position: 2, keyword: true, default: '''GRU'''}
      bidirectional: {position: 3, keyword: true, default: 'True'}
      attention: {position: 4, keyword: true, default: 'True'}
      hidden_size: {position: 5, keyword: true, default: '256'}
      num_layers: {position: 6, keyword: true, default: '3'}
      shuffle: {position: 7, keyword: true, default: '0.75'}
    .forward:
      self: {position: 0, keyword: true, required: true}
      inputs: {position: 1, keyword: true, required: true}
      data_samples: {position: 2, keyword: true, default: None}
      mode: {position: 3, keyword: true, default: '''tensor'''}
    .logits:
      self: {position: 0, keyword: true, required: true}
      batch: {position: 1, keyword: true, required: true}
    .losses:
      self: {position: 0, keyword: true, required: true}
      logits: {position: 1, keyword: true, required: true}
      targets: {position: 2, keyword: true, required: true}
  mmdet_asap.rescoring.PairwiseRescorer:
    bases: [BaseModel]
    ():
      self: {position: 0, keyword: true, required: true}
      num_classes: {position: 1, keyword: true, required: true}
      hidden_size: {position: 2, keyword: true, default: '64'}
      dropout: {position: 3, keyword: true, default: '0.2'}
      class_dropout: {position: 4, keyword: true, default: '0.3'}
    .forward:
      self: {position: 0, keyword: true, required: true}
      inputs: {position: 1, keyword: true, required: true}
      data_samples: {position: 2, keyword: true, default: None}
      mode: {position: 3, keyword: true, default: '''tensor'''}
    .logits:
      self: {position: 0, keyword: true, required: true}
      batch: {position: 1, keyword: true, required: true}
    .losses:
      self: {position: 0, keyword: true, required: true}
      logits: {position: 1, keyword: true, required: true}
      targets: {position: 2, keyword: true, required: true}
  mmdet_asap.rescoring.attach_rescorer:
    detector: {position: 0, keyword: true, required: true}
    path: {position: 1, keyword: true, required: true}
  mmdet_asap.errors.ASAPError:
    bases: []
  mmdet_asap.errors.BuildError:
    bases: [ASAPError, RuntimeError]
  mmdet_asap.errors.InputError:
    bases: [ASAPError, ValueError]
  mmdet_asap.demo.checkpoint:
    model: {position: 0, keyword: true, required: true}
  mmdet_asap.demo.data_root: {}
  mmdet_asap.__version__: str
  modules: [mmdet_asap.engine.allow_list]
schemas:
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
  select:
    returns: Tensor, Tensor, Tensor
    maps: {type: 'List[Tensor]', position: 0, required: true}
    k: {type: int, position: 1, required: true}
    threshold: {type: float, position: 2, required: true}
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
  asap_nms:
    returns: Tensor, Tensor, Tensor
    boxes: {type: Tensor, position: 0, required: true}
    scores: {type: Tensor, position: 1, required: true}
    anchor_ids: {type: Tensor, position: 2, required: true}
    tables: {type: 'List[Tensor]', position: 3, required: true}
    map_sizes: {type: 'List[int]', position: 4, required: true}
    iou_threshold: {type: float, position: 5, required: true}
    max_num: {type: int, position: 6, required: true}
registries:
  mmdet.MODELS: [ASAPNMS, ASAPRPNHead, MaxPoolNMS, accelerated]
  mmdet.HOOKS: [ASAPHook]
  mmengine.MODELS: [ContextualRescorer, PairwiseRescorer]
commands:
  mmdet-asap:
    -h:
      values: [0]
    --help:
      values: [0]
    --version:
      values: [0]
    argument 1:
      values: [1]
      required: true
      choices: [setup, demo, test, train, benchmark, rescore]
  mmdet-asap setup:
    -h:
      values: [0]
    --help:
      values: [0]
    --rebuild-mmcv:
      values: [0]
      default: 'False'
      alone: 'True'
  mmdet-asap demo:
    -h:
      values: [0]
    --help:
      values: [0]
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
  mmdet-asap benchmark:
    -h:
      values: [0]
    --help:
      values: [0]
    argument 1:
      values: [1]
      required: true
      choices: [fps, sweep, nms]
  mmdet-asap benchmark fps:
    -h:
      values: [0]
    --help:
      values: [0]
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
    --fuse-conv-bn:
      values: [0]
      default: 'False'
      alone: 'True'
    --task:
      values: [1]
      default: None
      choices: [inference]
  mmdet-asap benchmark sweep:
    -h:
      values: [0]
    --help:
      values: [0]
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
    -h:
      values: [0]
    --help:
      values: [0]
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
      choices: [proposals, detections, boxes, kept, classes, ops, threads, scattered]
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
  mmdet-asap rescore:
    -h:
      values: [0]
    --help:
      values: [0]
    argument 1:
      values: [1]
      required: true
      choices: [train, apply, report]
  mmdet-asap rescore train:
    -h:
      values: [0]
    --help:
      values: [0]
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
    -h:
      values: [0]
    --help:
      values: [0]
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
    -h:
      values: [0]
    --help:
      values: [0]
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
  python -m mmdet_asap.demo.export:
    -h:
      values: [0]
    --help:
      values: [0]
    argument 1:
      values: [1]
      required: true
    argument 2:
      values: [1]
      required: true
  tools/benchmark.py: {runs: mmdet-asap benchmark}
  tools/rescore.py: {runs: mmdet-asap rescore}
  tools/survey.py:
    -h:
      values: [0]
    --help:
      values: [0]
    argument 1:
      values: [0, 1]
      default: '''**/*.py'''
    --out:
      values: [1]
      default: None
  tools/test.py: {runs: mmdet-asap test}
  tools/train.py: {runs: mmdet-asap train}
  scripts: [tools/dist_run.sh, tools/dist_test.sh, tools/dist_train.sh]
  make: [demo, test, lint, setup, test-clang, test-aarch64, test-old-stack, test-onedl]
variables: [MMDET_ASAP_CACHE, MMDET_ASAP_CUDA, XDG_CACHE_HOME, CXX, MAX_JOBS, FORCE_CUDA, CUDA_HOME, CUDA_PATH,
  TORCH_CUDA_ARCH_LIST, NNODES, NODE_RANK, MASTER_ADDR, PORT, PYTHON]
