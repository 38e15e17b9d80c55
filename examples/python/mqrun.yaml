consumers:
  stock:
    topic: orders
    handler: {worker: [python3, stock.py]}
