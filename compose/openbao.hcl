storage "raft" {
  path    = "/openbao/file"
  node_id = "openbao"

  # A single node need not wait long to elect itself leader.
  performance_multiplier = 1
}

listener "tcp" {
  address     = "0.0.0.0:8200"
  tls_disable = true
}

api_addr     = "http://openbao:8200"
cluster_addr = "https://127.0.0.1:8201"
