"""The route groups that start jobs."""

from stagepipe.gateway.routes.audio import Audio
from stagepipe.gateway.routes.chat import Chat
from stagepipe.gateway.routes.images import Images
from stagepipe.gateway.routes.videos import Videos

GENERATION_GROUPS = (Videos, Images, Audio, Chat)
