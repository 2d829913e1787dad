"""What defines a function version. One declaration serves the request, the store and the reply."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field

from fnplane_core.charts import ChartUrl
from fnplane_core.definitions import Args, Description, Image, Tags, Variable, WorkloadName
from fnplane_core.llm import Priority
from fnplane_core.rates import RateLimit
from fnplane_core.telemetries import Telemetries
from fnplane_core.wire import Choice, Document, Duration, Integer, Text
from fnplane_core.workloads import PROCESS_SCHEME

DEFAULT_PORT = 8000


Port = Annotated[Integer, Field(ge=1, le=65535)]
# The characters of RFC 3986, and so nothing that could end a request line.
Uri = Annotated[str, Field(pattern=r"^[A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=%-]+$", max_length=2048)]
Name = Annotated[Text, Field(min_length=1, max_length=256)]
Annotations = Annotated[dict[Name, Annotated[str, Field(max_length=256 * 1024)]], Field(max_length=4)]


class Protocol(Choice):
    HTTP = "HTTP"
    GRPC = "gRPC"


class FunctionType(Choice):
    DEFAULT = "DEFAULT"
    STREAMING = "STREAMING"
    LLM = "LLM"


class BodyFormat(Choice):
    CUSTOM = "CUSTOM"
    PREDICT_V2 = "PREDICT_V2"


class Visibility(Choice):
    PRIVATE = "private"
    AUTHORIZED = "authorized"
    PUBLIC = "public"


class Health(Document):
    protocol: Protocol
    uri: Uri
    port: Port
    timeout: Annotated[Duration, Field(gt=timedelta(0))]
    expected_status_code: Annotated[Integer, Field(ge=200, le=599)]


class Artifact(Document):
    name: Name
    version: Name
    uri: Uri


class LlmConfig(Document):
    uris: Annotated[list[Uri], Field(min_length=1)]
    routing_method: Name | None = None
    token_rate_limit: Name | None = None
    tokenizer: Name | None = None


class LlmInvocationConfig(Document):
    priority: Priority | None = None


class Model(Document):
    name: Name
    version: Name | None = None
    uri: Uri | None = None
    llm_config: LlmConfig | None = None


class Definition(Document):
    """Absent and empty lists are both None, so that replies leave them out."""

    name: WorkloadName
    description: Description | None = None
    function_type: FunctionType = FunctionType.DEFAULT
    inference_url: Uri
    inference_port: Port | None = None
    api_body_format: BodyFormat = BodyFormat.CUSTOM
    container_image: Image | None = None
    container_args: Args | None = None
    container_environment: list[Variable] | None = None
    helm_chart: ChartUrl | None = None
    helm_chart_service_name: Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=63)] | None = None
    health: Health | None = None
    models: list[Model] | None = None
    resources: list[Artifact] | None = None
    tags: Tags | None = None
    rate_limit: RateLimit | None = None
    llm_invocation_config: LlmInvocationConfig | None = None
    telemetries: Telemetries | None = None
    annotations: Annotations | None = None
    """What tools such as `fnplane deploy` remember of it. They are shown only to those who may deploy it."""

    @property
    def is_process(self) -> bool:
        return (self.container_image or "").startswith(PROCESS_SCHEME)


def as_path(uri: str) -> str:
    return uri if uri.startswith("/") else f"/{uri}"
