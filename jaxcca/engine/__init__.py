"""Running a function of one start on many: lanes, blocks, devices and workers."""
