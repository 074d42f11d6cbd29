# Nodes with four GPUs each. With the nodes' real names here, ranks take their own node's GPUs in whatever order the
# launcher placed them. Other names are only labels, and ranks then follow this file's order.

# mpirun -n 9 --hostfile hostfiles/two_nodes
mapping_default:
  node1: [2, 1, 1, 1]
  node2: [1, 1, 1, 1]

# mpirun -n 17 --hostfile hostfiles/four_nodes
four_nodes:
  node1: [2, 1, 1, 1]
  node2: [1, 1, 1, 1]
  node3: [1, 1, 1, 1]
  node4: [1, 1, 1, 1]
