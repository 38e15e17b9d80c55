consumers:
  stock:
    topic: orders
    concurrency: 16
    # One process handles all 16 at once.
    handler: {worker: [node, stock.mjs], processes: 1}
