"""The client side: `trimaran bench`, `tune` and `infer`. It works with any KServe v2 server."""
