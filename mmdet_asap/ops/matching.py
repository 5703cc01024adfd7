from .greedy import match_boxes

__all__ = ['match_boxes']
