# One node with eight GPUs. Goes with hostfiles/one_node.

# mpirun -n 9: a worker on each GPU
mapping_default:
  node1: [2, 1, 1, 1, 1, 1, 1, 1]

# mpirun -n 5: the upper four GPUs, on a node that another job uses too
upper_half:
  node1: [0, 0, 0, 0, 2, 1, 1, 1]
