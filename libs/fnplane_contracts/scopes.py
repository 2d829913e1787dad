"""All authorization scopes, and which credentials may hold them."""

from enum import StrEnum


class Scope(StrEnum):
    """A permission that a credential can hold."""

    REGISTER_FUNCTION = "register_function"
    UPDATE_FUNCTION = "update_function"
    DELETE_FUNCTION = "delete_function"
    LIST_FUNCTIONS = "list_functions"
    LIST_FUNCTIONS_DETAILS = "list_functions_details"
    DEPLOY_FUNCTION = "deploy_function"
    INVOKE_FUNCTION = "invoke_function"
    QUEUE_DETAILS = "queue_details"
    UPDATE_SECRETS = "update_secrets"
    LAUNCH_TASK = "launch_task"
    LIST_TASKS = "list_tasks"
    TASK_DETAILS = "task_details"
    CANCEL_TASK = "cancel_task"
    DELETE_TASK = "delete_task"
    LIST_EVENTS = "list_events"
    LIST_RESULTS = "list_results"
    AUTHORIZE_CLIENTS = "authorize_clients"
    MANAGE_TELEMETRIES = "manage_telemetries"

    LIST_CLUSTER_GROUPS = "list_cluster_groups"
    CLUSTER_MANAGEMENT = "cluster-management"
    MANAGE_REGISTRY_CREDENTIALS = "manage_registry_credentials"
    TERMINATE_INSTANCES = "admin:delete_function"
    INSTANCE_REQUEST = "instance-request"
    CLUSTER_LISTING = "cluster_listing"
    INSTANCE_TYPES = "instance_types"
    GPU_LISTING = "gpu_listing"
    REGIONS_LISTING = "regions_listing"
    CLUSTERS_LISTING = "clusters_listing"
    ATTRIBUTES_LISTING = "attributes_listing"
    GPU_USAGE = "gpu-usage"
    READ_AUDIT = "read_audit"
    MANAGE_KEYS = "manage_keys"
    ACCOUNT_SETUP = "account_setup"
    RUN_PROCESS = "run_process"

    CHECK_KEYS = "keys:check"
    REVOKE_KEYS = "keys:revoke"
    READ_ROUTES = "routes:read"
    READ_ACCOUNTS = "accounts:read"
    COLLECT_AUDIT = "audit:collect"
    COLLECT_USAGE = "usage:collect"
    COUNT_TASKS = "tasks:count"
    HOLD_TELEMETRIES = "telemetries:hold"
    READ_BUNDLES = "bundles:read"
    HOLD_BUNDLES = "bundles:hold"
    READ_WORKLOADS = "workloads:read"
    WRITE_WORKLOADS = "workloads:write"
    SCALE_WORKLOADS = "workloads:scale"
    VALIDATE_CHARTS = "helmreval:validate"
    RENDER_CHARTS = "helmreval:render"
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
        Scope.LAUNCH_TASK,
        Scope.LIST_TASKS,
        Scope.TASK_DETAILS,
        Scope.CANCEL_TASK,
        Scope.DELETE_TASK,
        Scope.LIST_EVENTS,
        Scope.LIST_RESULTS,
        Scope.AUTHORIZE_CLIENTS,
        Scope.MANAGE_TELEMETRIES,
    }
)
"""The scopes that an API key can hold. Only a token can hold the other scopes."""

ACCOUNT_SCOPES = KEY_SCOPES | {Scope.LIST_CLUSTER_GROUPS, Scope.MANAGE_REGISTRY_CREDENTIALS, Scope.READ_AUDIT}
"""The scopes that also have an admin variant, such as `admin:deploy_function` for `deploy_function`.

The admin variant allows the same operations on any account.
"""
ADMIN_SCOPE_PREFIX = "admin:"
ALL_SCOPES = frozenset({*Scope, *(ADMIN_SCOPE_PREFIX + scope for scope in ACCOUNT_SCOPES)})
