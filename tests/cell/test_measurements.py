import pytest

from matrixrun.cell import counters
from matrixrun.cell.measurements import Measurements, Timing, describe_slow_client, to_metrics
from matrixrun.cell.workload.load import Load


def test_the_requests_of_replicas_are_pooled():
    first = Measurements(tokens=30, seconds=2, timings=[Timing(latency=x) for x in (1, 2, 3)], failures=1)
    second = Measurements(tokens=10, seconds=4, timings=[Timing(latency=10, ttft=1, gaps=[2, 4], tpot=3)])
    metrics = to_metrics([first, second])
    latencies = [metrics[f"latency_{figure}"] for figure in ("mean", "p50", "p90", "p99")]
    assert latencies == pytest.approx([4, 2.5, 7.9, 9.79])
    assert (metrics["ttft_p99"], metrics["itl_mean"], metrics["tpot_p50"]) == (1, 3, 3)
    assert (metrics["requests_per_second"], metrics["tokens_per_second"], metrics["error_rate"]) == (
        1,
        10,
        0.2,
    )


def test_tokens_that_a_server_did_not_count_are_no_throughput_of_zero():
    assert to_metrics([Measurements(seconds=1)]) == {}


@pytest.mark.parametrize(
    ("lags", "ttft", "is_slow"),
    [([0.001] * 100, 0.005, False), ([0.0] * 100 + [0.5], 0.1, True), ([0.0] * 100 + [0.5], 10, False)],
)
def test_a_client_is_slow_if_its_lag_matters_beside_the_ttft(lags, ttft, is_slow):
    metrics = to_metrics([Measurements(seconds=1, timings=[Timing(latency=20, ttft=ttft)], lags=lags)])
    assert bool(describe_slow_client(metrics)) == is_slow


def test_counters_are_summed_over_labels_and_a_feature_that_is_off_has_none():
    before = counters.from_prometheus('vllm:prefix_cache_queries_total{engine="0"} 1e+03\n')
    after = counters.from_prometheus(
        "# HELP vllm:prefix_cache_hits_total 5 hits\n"
        'vllm:prefix_cache_queries_total{engine="0",model_name="a} 7"} 1006.0\n'
        'vllm:prefix_cache_queries_total{engine="1"} 2.0 1700000000\n'
        'vllm:prefix_cache_hits_created{engine="0"} 1.7e+09\n'
        "vllm:prefix_cache_hits_total 2\n"
    )
    assert counters.with_rates(counters.increase(before, after)) == {
        "prefix_cache_queries": 8,
        "prefix_cache_hits": 2,
        "prefix_cache_hit_rate": 0.25,
    }


def test_arrivals_are_uneven_repeatable_and_end_at_the_rate():
    load = Load(concurrency=None, rate=4, warmup=0, keep_prefix_cache=False)
    times = load.arrivals(100)
    assert times == sorted(times) == load.arrivals(100)
    assert times[-1] == pytest.approx(25)
    assert times[0] != pytest.approx(times[1] - times[0])
