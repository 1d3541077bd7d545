# The gateway between scanners and a PACS, on top of docker-compose.yml. Put these lines in a file named
# .env beside this one, so that every docker compose command includes it:
#   COMPOSE_FILE=docker-compose.yml:docker-compose.gateway.yml
#   SCANNERS=CT1@10.1.2.3,CT2@10.1.2.4
#   PACS=dicom://PACS@pacs.example:104
services:
  api:
    # Replaced, not merged: a merged list would put the gateway's defaults after bodyrange.env.
    env_file: &settings !override
      - deploy/compose.env
      - deploy/compose.gateway.env
      - path: bodyrange.env
        required: false
    ports:
      - 11112:11112 # On every address, for the scanners. The HTTP port stays on loopback.

  worker:
    env_file: *settings
