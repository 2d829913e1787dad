"""Every scope, and who may hold it."""

from enum import StrEnum


class Scope(StrEnum):
    REGISTER_FUNCTION = "register_function"
    UPDATE_FUNCTION = "update_function"
    DELETE_FUNCTION = "delete_function"
    LIST_FUNCTIONS = "list_functions"
    LIST_FUNCTIONS_DETAILS = "list_functions_details"
    DEPLOY_FUNCTION = "deploy_function"
    INVOKE_FUNCTION = "invoke_function"
    QUEUE_DETAILS = "queue_details"
    UPDATE_SECRETS = "update_secrets"

    LIST_CLUSTER_GROUPS = "list_cluster_groups"
    CLUSTER_MANAGEMENT = "cluster-management"
    MANAGE_KEYS = "manage_keys"
    ACCOUNT_SETUP = "account_setup"
    RUN_PROCESS = "run_process"

    CHECK_KEYS = "keys:check"
    READ_ROUTES = "routes:read"
    READ_WORKLOADS = "workloads:read"
    WRITE_WORKLOADS = "workloads:write"
    SCALE_WORKLOADS = "workloads:scale"
    NOTARY_SIGN = "notary-sign"
    READ_SECRETS = "ess:secrets-consumer"
    ADMINISTER_SECRETS = "ess:secrets-admin"
    ADMINISTER_ENTITIES = "ess:entities-admin"
    ROTATE_KEYS = "keys:rotate"


KEY_SCOPES = frozenset(
    {
        Scope.REGISTER_FUNCTION,
        Scope.UPDATE_FUNCTION,
        Scope.DELETE_FUNCTION,
        Scope.LIST_FUNCTIONS,
        Scope.LIST_FUNCTIONS_DETAILS,
        Scope.DEPLOY_FUNCTION,
        Scope.INVOKE_FUNCTION,
        Scope.QUEUE_DETAILS,
        Scope.UPDATE_SECRETS,
    }
)
"""What an API key can hold. The rest need a token."""

SERVICE_SCOPES: dict[str, frozenset[Scope]] = {
    "api": frozenset({Scope.CHECK_KEYS, Scope.READ_WORKLOADS, Scope.WRITE_WORKLOADS, Scope.ADMINISTER_SECRETS}),
    "icms": frozenset({Scope.NOTARY_SIGN}),
    "autoscaler": frozenset({Scope.READ_WORKLOADS, Scope.SCALE_WORKLOADS}),
    "invocation": frozenset({Scope.CHECK_KEYS, Scope.READ_ROUTES}),
}
"""The services that call others, and all that each may ask of them."""
