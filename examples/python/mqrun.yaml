consumers:
  stock:
    topic: orders
    handler:
      worker: [python3, stock.py]
      # Not needed after `pip install ../../packages/python`.
      env: {PYTHONPATH: ../../packages/python/src}
