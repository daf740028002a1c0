"""The OpenAI API, as a translation onto the one internal request. Templates and tokens are the worker's business."""
