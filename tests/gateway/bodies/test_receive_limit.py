from trimaran.gateway.bodies.receive_limit import SharedReceiveLimit


def test_gateways_fill_one_budget_and_a_restart_clears_a_part(tmp_path):
    first, second = (SharedReceiveLimit(100, tmp_path / "budget", replica, 2) for replica in range(2))
    assert first.change(0, 100)
    assert not second.change(0, 1)
    assert first.change(100, 60)
    assert second.change(1, 40)

    restarted = SharedReceiveLimit(100, tmp_path / "budget", 0, 2)
    assert second.change(40, 100)
    assert not restarted.change(0, 1)
