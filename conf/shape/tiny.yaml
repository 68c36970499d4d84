# Ragged sizes that take about a second on a CPU. Each kernel gives its own, under shapes.tiny.
