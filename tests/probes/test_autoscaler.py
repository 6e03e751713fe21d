from tune_headroom.probes.autoscaler import NodeType, read_node_types


def test_only_the_types_that_may_be_launched_are_read(tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text(
        """
        max_workers: 5
        head_node_type: head
        available_node_types:
          head: {resources: {CPU: 64}}
          retired: {resources: {CPU: 32}, max_workers: 0}
          small: {resources: {CPU: 2}}
        """
    )
    assert read_node_types(path) == [NodeType("small", {"CPU": 2}, 5)]
