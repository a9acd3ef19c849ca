# @package _global_
driver: openai
server.command: [python, -m, matrixrun.cell.drivers.openai.ray_serve, "{port}", "{engine_file}"]
