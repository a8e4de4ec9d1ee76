"""The names that stand for an image even with no tag or namespace, as in `COPY --from=busybox`."""

# Docker Hub has only its official images under such names. These are the systems, languages and servers among them.
_NAMES = """
almalinux alpine amazoncorretto amazonlinux archlinux bash buildpack-deps busybox caddy cassandra centos cirros
clickhouse clojure composer consul couchdb dart debian docker drupal eclipse-mosquitto eclipse-temurin elasticsearch
elixir erlang fedora flink fluentd gcc golang gradle groovy haproxy haskell haxe hello-world httpd ibmjava influxdb
jetty jruby julia kibana kong logstash mariadb maven memcached mongo mono mysql nats neo4j nextcloud nginx node openjdk
oraclelinux perl photon php postgres pypy python r-base rabbitmq redis registry rockylinux ros ruby rust sapmachine solr
spark swift telegraf tomcat traefik ubuntu varnish vault wordpress zookeeper
"""
OFFICIAL_IMAGES = frozenset(_NAMES.split())
