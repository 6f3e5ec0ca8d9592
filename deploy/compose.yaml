# A coordinator and three sites that share scikit-learn's digits, with TLS and node authentication.
#   docker compose -f deploy/compose.yaml up --build --detach
#   docker compose -f deploy/compose.yaml logs --follow submit
# Each site mounts only its own volume, which holds its key, its state and its privacy ledger.
name: umbel

x-umbel: &umbel
  image: umbel
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-site: &site
  <<: *umbel
  # A revoked site ends with status 77. Docker can't exempt one status from restarts, so the container then idles, and
  # shows as unhealthy. The trap passes a request to stop on to the site.
  command:
    - sh
    - -c
    - |
      umbel site /site &
      trap 'kill $$!; wait $$!; exit' TERM INT
      wait $$!
      status=$$?
      [ $$status = 77 ] && exec sleep infinity
      exit $$status
  restart: unless-stopped
  stop_grace_period: 20s
  depends_on:
    coordinator: {condition: service_healthy}
  healthcheck:
    # A site removes this file when its SuperNode ends, and touches it while the SuperNode answers.
    test: [CMD-SHELL, "find /site/state/nodes -name alive -mmin -1 | grep -q ."]
    interval: 10s
    start_period: 120s

services:
  provision:
    <<: *umbel
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    command: [umbel, provision, /federation, --address, "coordinator:9092", --pooled, --site, site-0, --site, site-1, --site, site-2]
    network_mode: none
    volumes:
      - authority:/federation
      - coordinator:/federation/coordinator
      - site-0:/federation/sites/site-0
      - site-1:/federation/sites/site-1
      - site-2:/federation/sites/site-2

  coordinator:
    <<: *umbel
    command: [umbel, serve, /coordinator]
    restart: unless-stopped
    stop_grace_period: 20s
    depends_on:
      provision: {condition: service_completed_successfully}
    volumes: ["coordinator:/coordinator", "runs:/runs"]
    healthcheck:
      test: [CMD, umbel, status, /coordinator]
      interval: 10s
      timeout: 30s
      start_period: 120s

  site-0:
    <<: *site
    volumes: ["site-0:/site"]

  site-1:
    <<: *site
    volumes: ["site-1:/site"]

  site-2:
    <<: *site
    volumes: ["site-2:/site"]

  submit:
    <<: *umbel
    command: [umbel, submit, digits, --coordinator, /coordinator, --set, clients.count=3, --set, rounds=5]
    network_mode: service:coordinator  # the Control API is on the coordinator's loopback
    working_dir: /runs
    depends_on:
      site-0: {condition: service_healthy}
      site-1: {condition: service_healthy}
      site-2: {condition: service_healthy}
    volumes: ["coordinator:/coordinator", "runs:/runs"]

volumes:
  authority:
  coordinator:
  runs:
  site-0:
  site-1:
  site-2:
