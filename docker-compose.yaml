# A complete control plane and one agent on one machine: docker compose up --wait. See docs/how-to/compose.md.
name: fnplane

x-fnplane: &fnplane
  image: ${FNPLANE_IMAGE:-fnplane:local}
  pull_policy: never # The service `secrets` builds it.
  networks: [plane]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 3s
  timeout: 10s
  start_period: 10m
  retries: 40 # `up` fails on an unhealthy container, and a service is unready while a dependency is being replaced.

x-service: &service
  <<: *fnplane
  restart: unless-stopped
  stop_grace_period: 150s # Calls in flight get two minutes.
  healthcheck: &service-health
    <<: *health
    interval: 15s # Infrequent, as each check starts a Python process and no container waits for these checks.
    retries: 8
    test:
      - CMD
      - python
      - -Sc
      - >-
        import socket, sys; probe = socket.create_connection(("127.0.0.1", 8080));
        probe.sendall(b"GET /ready HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
        answer = probe.makefile().read(); print(answer); sys.exit(answer.split()[1] != "200")

# For the containers that `up` waits for. A gateway is healthy once the services behind it are ready.
x-awaited: &awaited
  <<: [*health, *service-health]

x-peers: &peers
  FNPLANE_HOST: 0.0.0.0
  FNPLANE_ALLOW_PLAINTEXT: "true" # The containers' networks do not leave this machine.
  FNPLANE_APIKEYS_URL: http://apikeys:8080
  FNPLANE_API_URL: http://api:8080
  FNPLANE_ICMS_URL: http://icms:8080
  FNPLANE_ESS_URL: http://ess:8080
  FNPLANE_REVAL_URL: http://reval:8080
  FNPLANE_TASKS_URL: http://tasks:8080
  FNPLANE_INVOCATION_URL: http://invocation:8080

# Only the gateways can reach a service's main port, and Docker takes their addresses from the private ranges.
x-behind-gateway: &behind-gateway
  <<: *peers
  FNPLANE_TRUSTED_PROXIES: ${FNPLANE_CONTAINER_NETWORKS:-10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,fc00::/7}

# FNPLANE_STORE holds a password, so it is among each service's secrets.
x-settings: &settings
  <<: *behind-gateway
  FNPLANE_SECRETS_DIR: /secrets
  FNPLANE_BUS: nats://nats:4222
  FNPLANE_VAULT: http://openbao:8200

x-after-secrets: &after-secrets
  secrets: {condition: service_completed_successfully}

x-after-backends: &after-backends
  cassandra-roles: {condition: service_completed_successfully}
  nats: {condition: service_healthy}
  unsealer: {condition: service_healthy}

x-after-services: &after-services
  ess: {condition: service_started}
  apikeys: {condition: service_started}
  icms: {condition: service_started}
  api: {condition: service_started}
  invocation: {condition: service_started}
  reval: {condition: service_started}
  tasks: {condition: service_started}

services:
  # The control plane.

  gateway:
    <<: *service
    command: [serve, gateway]
    environment:
      <<: *peers
      FNPLANE_UI_URL: http://ui:8080
      FNPLANE_TRUSTED_PROXIES: ${FNPLANE_TRUSTED_PROXIES:-}
    ports: ["${FNPLANE_PUBLISH_HOST:-127.0.0.1}:${FNPLANE_PUBLISH_PORT:-8080}:8080"]
    healthcheck: *awaited
    depends_on: *after-services

  apikeys:
    <<: *service
    command: [serve, apikeys]
    environment:
      <<: *settings
      # If true, anyone who can reach the gateway is an admin, which includes every user of this machine.
      FNPLANE_OPEN_ADMIN: ${FNPLANE_OPEN_ADMIN:-false}
    volumes: ["secrets-apikeys:/secrets:ro"]
    depends_on: *after-backends

  ess:
    <<: *service
    command: [serve, ess]
    environment: *settings
    volumes: ["secrets-ess:/secrets:ro"]
    depends_on: *after-backends

  icms:
    <<: *service
    command: [serve, icms]
    environment:
      <<: *settings
      FNPLANE_AGENT_BUS: nats://nats:4222
    volumes: ["secrets-icms:/secrets:ro"]
    depends_on: *after-backends

  api:
    <<: *service
    command: [serve, api]
    environment:
      <<: *settings
      FNPLANE_BLOBS: /home/fnplane/blobs
    volumes: ["secrets-api:/secrets:ro", "blobs:/home/fnplane"]
    depends_on: *after-backends

  autoscaler:
    <<: *service
    command: [serve, autoscaler]
    environment: *settings
    volumes: ["secrets-autoscaler:/secrets:ro"]
    depends_on: *after-backends

  invocation:
    <<: *service
    command: [serve, invocation]
    environment:
      <<: *settings
      FNPLANE_BLOBS: /home/fnplane/blobs
      FNPLANE_FUNCTION_DOMAIN: ${FNPLANE_FUNCTION_DOMAIN:-}
      FNPLANE_WORKERS: ${FNPLANE_WORKERS:-}
    # A new volume inherits the owner of its mount point, and the user owns only the home directory.
    volumes: ["secrets-invocation:/secrets:ro", "blobs:/home/fnplane"]
    ports: ["127.0.0.1:10081:10081"]
    depends_on: *after-backends

  reval:
    <<: *service
    command: [serve, reval]
    environment: *settings
    volumes: ["secrets-reval:/secrets:ro"]
    depends_on: *after-secrets

  tasks:
    <<: *service
    command: [serve, tasks]
    environment:
      <<: *settings
      FNPLANE_BLOBS: /home/fnplane/blobs
    volumes: ["secrets-tasks:/secrets:ro", "blobs:/home/fnplane"]
    depends_on: *after-backends

  ui:
    <<: *service
    command: [serve, ui]
    environment:
      <<: *behind-gateway
      FNPLANE_SECRETS_DIR: /secrets
      FNPLANE_SERVER: http://gateway:8080
      FNPLANE_OPEN_ADMIN: ${FNPLANE_OPEN_ADMIN:-false}
    volumes: ["secrets-ui:/secrets:ro"]
    depends_on: *after-secrets

  # The cluster "local". Functions run in the agent's container, so it is kept off the control plane's network.

  agent:
    <<: *service
    command: [agent, --runtime, process, --allow-process, --allow-plaintext, --port, "8080"]
    init: true
    environment:
      FNPLANE_SERVER: http://agent-gateway:8080
      FNPLANE_SECRETS_DIR: /secrets
      FNPLANE_DATA_DIR: /run/fnplane
      FNPLANE_BUNDLE_CACHE_DIR: /home/fnplane/bundles
      FNPLANE_FAKE_GPUS: ${FNPLANE_FAKE_GPUS:-}
    networks: [functions]
    # Instances end with the container, and their secret files should never reach a disk.
    tmpfs: ["/run/fnplane:exec,uid=10001,gid=10001,mode=0700"]
    volumes: ["secrets-agent:/secrets:ro", "agent-home:/home/fnplane", "./examples:/examples:ro"]
    healthcheck: *awaited
    depends_on:
      register: {condition: service_completed_successfully}
      agent-gateway: {condition: service_healthy}

  agent-gateway:
    <<: *service
    command: [serve, gateway]
    environment:
      <<: *peers
      # Point this gateway away from apikeys, so that functions cannot use open admin. api responds with 404 instead.
      FNPLANE_APIKEYS_URL: http://api:8080
    networks: [plane, functions]
    healthcheck: *awaited
    depends_on: *after-services

  # The backends.

  cassandra:
    image: ${CASSANDRA_IMAGE:-cassandra:5.0.9}
    command:
      - cassandra
      - -f
      - -Dcassandra.config=file:///compose/cassandra.yaml
      - -Dcassandra.storagedir=/var/lib/cassandra
      # A single node has no peers to wait for.
      - -Dcassandra.skip_wait_for_gossip_to_settle=0
      - -Dcassandra.superuser_setup_delay_ms=0
    hostname: cassandra
    environment: {MAX_HEAP_SIZE: 1G, HEAP_NEWSIZE: 256M}
    networks: [plane]
    volumes: ["cassandra:/var/lib/cassandra", "./compose:/compose:ro"]
    restart: unless-stopped
    stop_grace_period: 60s
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/cassandra/9042"]

  nats:
    image: ${NATS_IMAGE:-nats:2.15.3-alpine}
    entrypoint: [nats-server, --config, /secrets/login.conf, --http_port, "8222"]
    user: "10001:10001"
    networks: [plane, functions]
    volumes: ["secrets-nats:/secrets:ro"]
    restart: unless-stopped
    depends_on: *after-secrets
    healthcheck:
      <<: *health
      test: [CMD, wget, -qO-, "http://127.0.0.1:8222/healthz"]

  openbao:
    image: ${OPENBAO_IMAGE:-openbao/openbao:2.6.5}
    entrypoint: [bao, server, -config=/compose/openbao.hcl]
    user: openbao
    init: true
    networks: [plane]
    volumes: ["openbao:/openbao/file", "./compose:/compose:ro"]
    restart: unless-stopped
    healthcheck:
      <<: *health
      test: [CMD, wget, -qO-, "http://127.0.0.1:8200/v1/sys/health"]

  # Set-up. Each step is safe to repeat, and runs at every `up`.

  secrets:
    <<: *fnplane
    build:
      context: .
      args:
        BASE_IMAGE: ${FNPLANE_BASE_IMAGE:-python:3.11-slim}
        HELM_IMAGE: ${HELM_IMAGE:-alpine/helm:3.19.0}
    entrypoint: [python, /compose/make_secrets.py]
    user: root # New volumes belong to root. The script chowns them, then switches to the image's user.
    environment:
      FNPLANE_OPEN_ADMIN: ${FNPLANE_OPEN_ADMIN:-false}
      FNPLANE_PUBLISH_HOST: ${FNPLANE_PUBLISH_HOST:-127.0.0.1}
    volumes:
      - ./compose:/compose:ro
      - secrets-agent:/secrets/agent
      - secrets-api:/secrets/api
      - secrets-apikeys:/secrets/apikeys
      - secrets-autoscaler:/secrets/autoscaler
      - secrets-backup:/secrets/backup
      - secrets-cassandra:/secrets/cassandra
      - secrets-ess:/secrets/ess
      - secrets-icms:/secrets/icms
      - secrets-invocation:/secrets/invocation
      - secrets-reval:/secrets/reval
      - secrets-tasks:/secrets/tasks
      - secrets-ui:/secrets/ui
      - secrets-nats:/secrets/nats
      - secrets-openbao:/secrets/openbao
      - secrets-register:/secrets/register

  cassandra-roles:
    <<: *fnplane
    entrypoint: [python, -m, fnplane_launcher.jobs.cassandra_roles]
    environment: {FNPLANE_CASSANDRA_HOST: cassandra, FNPLANE_SECRETS_DIR: /secrets}
    volumes: ["secrets-cassandra:/secrets:ro"]
    depends_on:
      <<: *after-secrets
      cassandra: {condition: service_healthy}

  unsealer:
    <<: *fnplane
    entrypoint: [python, /compose/unsealer.py]
    init: true
    tmpfs: ["/run/unsealer:uid=10001"]
    volumes: ["secrets-openbao:/secrets", "./compose:/compose:ro"]
    restart: unless-stopped
    depends_on:
      <<: *after-secrets
      openbao: {condition: service_started}
    healthcheck:
      <<: *health
      test: [CMD, test, -e, /run/unsealer/ready]

  register:
    <<: *fnplane
    entrypoint: [sh, /compose/register.sh]
    environment: {FNPLANE_SECRETS_DIR: /secrets}
    volumes: ["secrets-register:/secrets:ro", "secrets-agent:/agent", "./compose:/compose:ro"]
    depends_on:
      gateway: {condition: service_healthy}

  # Only for `docker compose run`, with `backup -` or `restore -`.

  backup:
    <<: *fnplane
    profiles: [backup]
    environment:
      <<: *settings
      FNPLANE_BLOBS: /home/fnplane/blobs
      FNPLANE_PASSPHRASE:
    logging: {driver: none} # Its standard output is the backup, which must not be logged.
    volumes: ["secrets-backup:/secrets:ro", "blobs:/home/fnplane"]
    depends_on: *after-backends

networks:
  plane:
  functions:

volumes:
  cassandra:
  openbao:
  blobs:
  agent-home:
  secrets-agent:
  secrets-api:
  secrets-apikeys:
  secrets-autoscaler:
  secrets-backup:
  secrets-cassandra:
  secrets-ess:
  secrets-icms:
  secrets-invocation:
  secrets-nats:
  secrets-openbao:
  secrets-register:
  secrets-reval:
  secrets-tasks:
  secrets-ui:
