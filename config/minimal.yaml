# The smallest file. With no broker declared, messages wait in SQLite in the state folder.
#   mqrun send -c config/minimal.yaml orders hello
#   mqrun run -c config/minimal.yaml
consumers:
  orders: {topic: orders, handler: {exec: cat}}
