"""Deformable attention, as one GridSample a level."""

from .tensors import FLOAT, Value, floats, longs, op, part


def deformable_attention(
    value: Value, shapes: Value, offsets: Value, logits: Value, references: Value
) -> Value:
    """Takes the op's form with `references`, which is the one that export traces."""
    (*_, heads, channels), (*_, levels, points) = value.shape, logits.shape
    centres = op.Unsqueeze(part(references, 0, 2), [2, 4])
    if references.shape[-1] == 2:
        sides = op.Cast(op.Gather(shapes, longs([1, 0]), axis=1), to=FLOAT)
        offsets = op.Div(offsets, op.Unsqueeze(sides, [1]))
    else:
        sides = op.Unsqueeze(part(references, 2, 4), [2, 4])
        offsets = op.Mul(offsets, op.Mul(sides, floats(0.5 / points)))
    grids = op.Sub(op.Mul(op.Add(centres, offsets), floats(2)), floats(1))
    weights = op.Softmax(op.Reshape(logits, [0, 0, heads, levels * points]), axis=3)

    # Each head is an image of its own, and the queries come last, where the runtimes vectorise.
    queries, batch = op.Shape(logits, start=1, end=2), op.Shape(logits, end=1)

    def by_head(tensor: Value, order: list[int], *sizes: Value) -> Value:
        sizes = tuple(longs([size]) if isinstance(size, int) else size for size in sizes)
        return op.Reshape(op.Transpose(tensor, perm=order), op.Concat(longs([-1]), *sizes, axis=0))

    grids = by_head(grids, [0, 2, 3, 4, 1, 5], levels, points, queries, 2)
    weights = by_head(weights, [0, 2, 3, 1], levels, points, queries)
    start, total = longs([0]), None
    for level in range(levels):
        size = op.Gather(shapes, longs(level))
        end = op.Add(start, op.ReduceProd(size))
        maps = by_head(op.Slice(value, start, end, [1]), [0, 2, 3, 1], channels, size)
        samples = op.GridSample(maps, op.Gather(grids, longs(level), axis=1))
        own = op.ReduceSum(op.Mul(samples, part(weights, level, level + 1, 1)), [2], keepdims=0)
        start, total = end, own if total is None else op.Add(total, own)
    total = op.Reshape(total, op.Concat(batch, longs([heads * channels]), queries, axis=0))
    return op.Transpose(total, perm=[0, 2, 1])
