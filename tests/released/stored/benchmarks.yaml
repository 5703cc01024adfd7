# Written by ../make.py with commit 5bc62d6.
fps:
  keys: [complete, environment, tables]
  environment: [device, processor, cores, threads, instruction set, Python, mmdet_asap, torch, mmengine,
    mmcv, mmdet, images]
  tables:
    fps:
      keys: [title, rows, notes]
      rows: [ap, ap50, backbone_ms, config, convolutions_ms, final_nms_ms, fps, ms, other_ms, proposals_ms,
        roi_head_ms, spread_ms]
sweep:
  keys: [complete, environment, tables, advice]
  environment: [device, processor, cores, threads, instruction set, Python, mmdet_asap, torch, mmengine,
    mmcv, mmdet, config, images]
  tables:
    neighbors:
      keys: [title, rows, notes]
      rows: ['20', '40', '80', setting]
    prior:
      keys: [title, rows, notes]
      rows: [anchor_iou, missed, overlapping, skipped]
    settings:
      keys: [title, rows, notes]
      rows: [agreement, alpha, ap, ap50, ar, gamma, iou_tests, kept, method, ms, multi_scale, over_exact,
        reached, recall50, setting, speed_up, strided_above]
nms:
  keys: [complete, environment, tables]
  environment: [device, processor, cores, threads, instruction set, Python, mmdet_asap, torch, mmengine,
    mmcv, mmdet, images]
  tables:
    proposals:
      keys: [title, rows, notes]
      rows: [agreement, case, method, ms, over_floor, speed_up, spread_ms]
    detections:
      keys: [title, rows, notes]
      rows: [agreement, case, method, ms, over_floor, speed_up, spread_ms]
    boxes:
      keys: [title, rows, notes]
      rows: [agreement, boxes, case, limit, method, ms, series, speed_up, spread_ms]
    kept:
      keys: [title, rows, notes]
      rows: [agreement, boxes, case, limit, method, ms, series, speed_up, spread_ms]
    classes:
      keys: [title, rows, notes]
      rows: [agreement, candidates, case, classes, method, ms, over_floor, series, speed_up, spread_ms]
    ops:
      keys: [title, rows, notes]
      rows: [agreement, case, method, ms, speed_up, spread_ms]
    threads:
      keys: [title, rows, notes]
      rows: [agreement, case, method, ms, speed_up, spread_ms]
    scattered:
      keys: [title, rows, notes]
      rows: [boxes, case, method, ms, spread_ms]
