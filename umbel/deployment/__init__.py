"""Running a real federation: provisioning its folders, supervising Flower's processes, and queueing its runs."""
