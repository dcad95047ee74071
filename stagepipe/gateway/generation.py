"""The route groups that start jobs."""

from stagepipe.gateway.routes.audio import AudioRoutes
from stagepipe.gateway.routes.chat import ChatRoutes
from stagepipe.gateway.routes.images import ImageRoutes
from stagepipe.gateway.routes.videos import VideoRoutes

GENERATION_GROUPS = (VideoRoutes, ImageRoutes, AudioRoutes, ChatRoutes)
