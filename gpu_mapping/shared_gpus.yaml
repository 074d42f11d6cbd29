# Several workers on a GPU, as FedML's users lay them out. Each worker plans for its share of the GPU's memory.

# mpirun -n 3: two workers on one GPU
mapping_default:
  node1: [3]

# mpirun -n 9 --hostfile hostfiles/one_node: two workers on each of four GPUs
two_a_gpu:
  node1: [3, 2, 2, 2]
