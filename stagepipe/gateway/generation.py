"""The route groups that start jobs."""

from stagepipe.gateway.audio import Audio
from stagepipe.gateway.chat import Chat
from stagepipe.gateway.images import Images
from stagepipe.gateway.videos import Videos

GENERATION_GROUPS = (Videos, Images, Audio, Chat)
