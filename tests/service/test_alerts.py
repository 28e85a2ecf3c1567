from phacobox.service.live.alerts import AlertDebouncer


def get_alert_times(pattern):
    alerts = AlertDebouncer()
    begun = [
        alerts.update("near_iris", mark == "#", tenth / 10) for tenth, mark in enumerate(pattern)
    ]
    return [since_s for since_s in begun if since_s is not None]


def test_brief_condition_raises_no_alert():
    assert get_alert_times("..#..##..#.") == []


def test_repeated_condition_raises_one_alert_at_its_start():
    assert get_alert_times("..######..######") == [0.2]


def test_condition_after_clear_delay_raises_new_alert():
    assert get_alert_times("#####" + "." * 25 + "#####") == [0.0, 3.0]
