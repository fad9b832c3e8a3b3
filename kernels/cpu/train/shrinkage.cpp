#include "cpu/train/shrinkage.h"

#include <algorithm>
#include <vector>

namespace gbdist {

void shrink_values(const TreeNode* nodes, i64 n_nodes, double decay, double damping,
                   double* values) {
  values[0] = nodes[0].value;
  std::vector<double> gains;
  for (i64 i = 0; i < n_nodes; ++i) {
    if (nodes[i].left >= 0) gains.push_back(nodes[i].improvement);
  }
  if (gains.empty()) return;
  const auto median = gains.begin() + gains.size() / 2;
  std::nth_element(gains.begin(), median, gains.end());

  std::vector<double> decays(n_nodes, 1.0);
  for (i64 i = 0; i < n_nodes; ++i) {  // Children come after their parent.
    const TreeNode& node = nodes[i];
    if (node.left < 0) continue;
    const double kept = decays[i] * (node.improvement / (node.improvement + damping * *median));
    for (const i32 child : {node.left, node.left + 1}) {
      values[child] = values[i] + kept * (nodes[child].value - node.value);
      decays[child] = decays[i] * decay;
    }
  }
}

}  // namespace gbdist
