"""Plain, slow statements of what the ops compute, on numpy arrays in fp32."""

import numpy as np

F32 = np.float32


def array(tensor):
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


@np.errstate(all='ignore')
def iou(box, others):
    left, top, right, bottom = others.T  # numpy is slow on rows of two
    widths = np.minimum(box[2], right) - np.maximum(box[0], left)
    heights = np.minimum(box[3], bottom) - np.maximum(box[1], top)
    shared = np.maximum(widths, 0) * np.maximum(heights, 0)
    areas = (right - left) * (bottom - top)
    ratio = shared / ((box[2:] - box[:2]).prod() + areas - shared)
    return np.where((shared >= np.finfo(F32).tiny) & (ratio > 0), ratio, 0)


def ranked(scores):
    """Best first, ties to the lower index, NaN left out."""
    order = np.argsort(-scores, kind='stable')
    return order[~np.isnan(scores[order])]


def greedy(boxes, scores, threshold, rivals=lambda i: True, limit=-1, offset=0):
    """The kept indices. `rivals(i)` masks the boxes that box i may suppress."""
    boxes = boxes + F32([0, 0, offset, offset])
    alive, kept = np.isfinite(boxes).all(1), []
    for i in ranked(scores):
        if alive[i] and not 0 < limit == len(kept):
            kept.append(int(i))
            alive &= ~((iou(boxes[i], boxes) > F32(threshold)) & rivals(i))
    return kept


@np.errstate(all='ignore')
def soft(boxes, scores, threshold, method, sigma, min_score, rivals=lambda i: True, limit=-1):
    """The kept indices and their decayed scores."""
    scores, alive, kept = scores.copy(), np.isfinite(boxes).all(1), []
    while (alive := alive & (scores >= F32(min_score))).any() and not 0 < limit == len(kept):
        candidates = np.flatnonzero(alive)
        i = candidates[scores[candidates].argmax()]
        kept.append(int(i))
        alive[i] = False
        overlap = iou(boxes[i], boxes)
        if method == 'gaussian':
            weight = np.exp(-(overlap * overlap) / F32(sigma), dtype=np.float64).astype(F32)
        else:
            weight = np.where(overlap >= F32(threshold), (1 - overlap) * (method == 'linear'), 1)
        decayed = np.where(weight > 0, scores * weight, 0)
        scores = np.where(alive & rivals(i) & (scores > 0), decayed, scores).astype(F32)
    return kept, scores[kept]


@np.errstate(all='ignore')
def matched(boxes, scores, labels, thresholds, overlap, merge):
    """SAHI's greedy merge: the kept indices, and their boxes."""

    def matches(box, others, threshold):
        sides = np.minimum(box[2:], others[..., 2:]) - np.maximum(box[:2], others[..., :2])
        shared = sides.clip(min=0).prod(-1)
        first, second = ((own[..., 2:] - own[..., :2]).prod(-1) for own in (box, others))
        whole = np.minimum(first, second) if overlap == 'smaller' else second + first - shared
        sane = np.isfinite(2 * first) & np.isfinite(2 * second)
        return sane & (shared >= np.finfo(F32).tiny) & (shared / whole >= F32(threshold))

    order = np.lexsort((*boxes.T[::-1], -scores))
    order = order[np.isfinite(boxes[order]).all(1) & ~np.isnan(scores[order])]
    kept, grown = [], []
    while len(order):
        best, order = order[0], order[1:]
        box, threshold = boxes[best], thresholds[labels[best]]
        claimed = (labels[order] == labels[best]) & matches(box, boxes[order], threshold)
        for other in boxes[order[claimed]] if merge else ():
            if matches(box, other, threshold):
                box = np.append(np.minimum(box, other)[:2], np.maximum(box, other)[2:])
        kept.append(int(best)), grown.append(box.tolist())
        order = order[~claimed]
    return kept, grown


def flat(maps, columns=None):
    """One image's (channels, H, W) maps in mmdet's order of anchors."""
    values = array(maps).transpose(1, 2, 0).reshape(-1)
    return values.reshape(-1, columns) if columns else values


def anchors(table, height, width):
    """A level's anchors, and whether strided placement keeps each."""
    y, x, template = np.indices((height, width, len(table.steps))).reshape(3, -1)
    shift = np.stack([x * table.stride[0], y * table.stride[1]] * 2, axis=1)
    step = np.array(table.steps)[template]
    return array(table.base_anchors)[template] + shift, (x % step == 0) & (y % step == 0)


def asap_rivals(anchor_boxes, levels, gammas):
    """The paper's rule: two boxes compete if their anchors, on one level, have IoU >= gamma."""
    return lambda i: (
        (levels == levels[i]) & (iou(anchor_boxes[i], anchor_boxes) >= gammas[levels[i]])
    )


@np.errstate(all='ignore')
def decode(anchor_boxes, deltas, shape, means, stds):
    anchor_boxes, deltas = anchor_boxes.astype(F32), deltas * F32(stds) + F32(means)
    sizes = anchor_boxes[:, 2:] - anchor_boxes[:, :2]
    centres = (anchor_boxes[:, :2] + anchor_boxes[:, 2:]) * F32(0.5) + sizes * deltas[:, :2]
    bound = F32(np.log(1000 / 16))
    halves = sizes * np.exp(deltas[:, 2:].clip(-bound, bound), dtype=np.float64).astype(F32) / 2
    boxes = np.concatenate([centres - halves, centres + halves], axis=1)
    return boxes if shape is None else boxes.clip(0, F32([shape[1], shape[0]] * 2))


@np.errstate(all='ignore')
def proposals(
    logits,
    deltas,
    tables,
    shape,
    nms_pre=1000,
    max_per_img=1000,
    iou_threshold=0.7,
    min_bbox_size=0,
    means=(0, 0, 0, 0),
    stds=(1, 1, 1, 1),
):
    """One image's boxes, scores and anchor numbers."""
    parts, first = [], 0
    for level, table in enumerate(tables):
        priors, placed = anchors(table, *logits[level].shape[1:])
        values = np.where(placed, flat(logits[level]), F32('nan'))
        top = np.sort(ranked(values)[: nms_pre if nms_pre > 0 else None])
        boxes = decode(priors[top], flat(deltas[level], 4)[top], shape, means, stds)
        parts.append((boxes, values[top], priors[top], first + top, np.full(len(top), level)))
        first += len(values)
    boxes, values, priors, ids, levels = map(np.concatenate, zip(*parts, strict=True))
    if min_bbox_size >= 0:
        values[~(boxes[:, 2:] - boxes[:, :2] > min_bbox_size).all(1)] = np.nan
    rivals = asap_rivals(priors, levels, [table.gamma for table in tables])
    kept = greedy(boxes, values, iou_threshold, rivals, max_per_img)
    return boxes[kept], 1 / (1 + np.exp(-values[kept])), ids[kept]
