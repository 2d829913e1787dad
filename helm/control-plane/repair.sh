# Repairs this member's share of the ring once a day. Cassandra forgets a deletion after ten days, and a member that had
# missed it would then bring the row back. A repair needs every member, so one that fails is tried again.
trap exit TERM
while true; do
    sleep "${pause:-120}" & wait $!
    nodetool repair --full --partitioner-range &
    if wait $!; then pause=86400; else pause=600; fi
done
