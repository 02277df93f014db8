# Makes gangway@.service of gangway.service. Each instance has a user, a file and directories of its own.
s|^Description=.*|& of %i|
s|/etc/gangway/gangway\.toml|/etc/gangway/%i.toml|
s|/run/gangway/|/run/gangway-%i/|
s|/var/lib/gangway/|/var/lib/gangway-%i/|
s|=gangway$|=gangway-%i|
