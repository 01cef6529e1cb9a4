"""The private names in whole models that earlier releases pickled, and what each loads as."""

from msamp import _aliases
from msamp._policy.exact import _nothing
from msamp._policy.switch import Switch
from msamp._switch.enable import Handle
from msamp._switch.watch import BeforeJoin, before_forward

_aliases.add("msamp.distributed._switch", Switch=Switch)
_aliases.add("msamp._enable", Handle=Handle)
_aliases.add("msamp._watch", BeforeJoin=BeforeJoin, before_forward=before_forward)
_aliases.add("msamp._initialize", _watch_for_ddp=_nothing)
_aliases.add(
    "msamp._narrowed", _Mark=type("_Mark", (), {}), _check_layout=_nothing, _check_autocast=_nothing
)
