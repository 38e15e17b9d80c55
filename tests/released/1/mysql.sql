CREATE TABLE `mqrun_claims` (
  `digest` varbinary(32) NOT NULL,
  `holder` varbinary(255) NOT NULL,
  `ends_at` bigint NOT NULL,
  PRIMARY KEY (`digest`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb3;
CREATE TABLE `mqrun_done` (
  `digest` varbinary(32) NOT NULL,
  `ends_at` bigint NOT NULL,
  PRIMARY KEY (`digest`),
  KEY `mqrun_done_end` (`ends_at`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb3;
INSERT INTO `mqrun_done` VALUES
(0x2E91D9B2AC813428EBF3FAB7B8A9512B270845BFC810305804C9674032B7E61D,1798616216649);
CREATE TABLE `mqrun_messages` (
  `seq` bigint NOT NULL AUTO_INCREMENT,
  `id` varbinary(255) NOT NULL DEFAULT (replace(uuid(),_utf8mb3'-',_utf8mb4'')),
  `topic` varbinary(255) NOT NULL,
  `tag` mediumblob,
  `message_keys` mediumblob,
  `properties` mediumblob,
  `sent_at` bigint NOT NULL DEFAULT ((timestampdiff(MICROSECOND,_utf8mb4'1970-01-01',utc_timestamp(3)) DIV 1000)),
  `due_at` bigint NOT NULL DEFAULT ((timestampdiff(MICROSECOND,_utf8mb4'1970-01-01',utc_timestamp(3)) DIV 1000)),
  `last_error` mediumblob,
  `failures` bigint NOT NULL DEFAULT '0',
  `dead` int NOT NULL DEFAULT '0',
  `leased_by` varbinary(255) DEFAULT NULL,
  `leased_until` bigint NOT NULL DEFAULT '0',
  `body` longblob NOT NULL,
  PRIMARY KEY (`seq`),
  KEY `mqrun_messages_due` (`topic`,`dead`,`due_at`,`seq`),
  KEY `mqrun_messages_order` (`topic`,`dead`,`seq`),
  KEY `mqrun_messages_leased` (`topic`,`leased_by`)
) ENGINE=InnoDB AUTO_INCREMENT=6 DEFAULT CHARSET=utf8mb3;
INSERT INTO `mqrun_messages` VALUES
(2,0x3441433534413038313045393444303741424643303030303030303031313245,0x72656C6561736564,NULL,0x6F2D32,NULL,1798357015843,1798357016646,0x746F6C6420746F5C6E646965,1,1,NULL,0,0x64656164),
(3,0x3838324342333934393145333438373742454639303030303030303036453037,0x72656C6561736564,NULL,0x6F2D33,NULL,1798357015945,1798357021650,0x746F6C6420746F206661696C,1,0,NULL,0,0x6661696C3A31),
(4,0x3235343432323342333546343430353341384235303030303030303039333439,0x72656C6561736564,NULL,0x6F2D31,NULL,1798357016770,1798357016832,NULL,0,0,NULL,0,0x636F7079),
(5,0x3138453532333737423746433442313841373931303030303030303036434441,0x72656C6561736564,0xE5B7B2E4BB98E6ACBE,0x6F2D34,0x7B22636F6C6F7572223A22726564227D,1798357016851,1798357016912,NULL,0,0,NULL,0,0x77616974696E67);
CREATE TABLE `mqrun_outbox` (
  `seq` bigint NOT NULL AUTO_INCREMENT,
  `id` varbinary(255) NOT NULL DEFAULT (replace(uuid(),_utf8mb3'-',_utf8mb4'')),
  `topic` varbinary(255) NOT NULL,
  `tag` mediumblob,
  `message_keys` mediumblob,
  `properties` mediumblob,
  `sent_at` bigint NOT NULL DEFAULT ((timestampdiff(MICROSECOND,_utf8mb4'1970-01-01',utc_timestamp(3)) DIV 1000)),
  `due_at` bigint NOT NULL DEFAULT ((timestampdiff(MICROSECOND,_utf8mb4'1970-01-01',utc_timestamp(3)) DIV 1000)),
  `last_error` mediumblob,
  `broker` varbinary(255) NOT NULL,
  `exchange` varbinary(255) DEFAULT NULL,
  `routing_key` varbinary(255) DEFAULT NULL,
  `set_aside` int NOT NULL DEFAULT '0',
  `body` longblob NOT NULL,
  PRIMARY KEY (`seq`),
  KEY `mqrun_outbox_order` (`broker`,`set_aside`,`seq`)
) ENGINE=InnoDB AUTO_INCREMENT=2 DEFAULT CHARSET=utf8mb3;
INSERT INTO `mqrun_outbox` VALUES
(1,0x3230443338423337333834343435424441343838303030303030303042353145,0x72656C6561736564,NULL,0x6F2D35,NULL,1798357016930,1798357017020,NULL,0x666172,NULL,NULL,0,0x6B657074);
CREATE TABLE `mqrun_schema` (
  `version` bigint NOT NULL,
  PRIMARY KEY (`version`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb3;
INSERT INTO `mqrun_schema` VALUES
(1);
