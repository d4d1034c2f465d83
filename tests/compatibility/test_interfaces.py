"""Every name that a release exposed to other programs still exists. New names are allowed."""

from tests.compatibility.interfaces import list_cli_flags, list_service_names


def find_missing_names(expected, actual):
    return [(group, name) for group, names in expected.items() for name in names if name not in actual.get(group, [])]


def test_commands_keep_their_flags_and_environment_variables(release):
    assert find_missing_names(release.expected["cli_flags"], list_cli_flags()) == []


def test_services_keep_their_operation_ids_metrics_log_keys_and_redis_keys(release, cluster, redis_server):
    assert find_missing_names(release.expected["service_names"], list_service_names(cluster, redis_server)) == []
