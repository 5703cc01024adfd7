"""`benchmark nms`: each op and stage against stock, and against other libraries."""
