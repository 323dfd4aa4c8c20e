"""When the daemon gives memory back. How much it holds is measured by bench/soak.py."""

from runferry.daemon.process import service


async def test_memory_is_released_after_each_request_and_garbage_collected_after_the_last(monkeypatch):
    done = []
    monkeypatch.setattr(service, "_malloc_trim", lambda _: done.append("trim"))
    monkeypatch.setattr(service.gc, "collect", lambda: done.append("collect"))
    seen = [set()]

    async def work_with(*open_requests):
        done.clear()
        seen.append(set(open_requests))
        await service.release_memory(*seen[-2:])
        return done

    assert await work_with() == []
    assert await work_with("a") == []
    assert await work_with("a", "b") == []
    assert await work_with("b", "c") == ["trim"]
    assert await work_with() == ["collect", "trim"]
    assert await work_with() == []
