CREATE TABLE `mqrun_claims` (
  `digest` varbinary(32) NOT NULL,
  `holder` varbinary(255) NOT NULL,
  `ends_at` bigint(20) NOT NULL,
  PRIMARY KEY (`digest`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
INSERT INTO `mqrun_claims` VALUES
(0x53CE8AB908012D77A4FFEF4FE03A61D629A73A60244AB65D3AD22BBB49BE6689,0x7061757365,9223372036854775807),
(0x6821F2961467D0276FF4EFE5EA9F6B2BAF617585A8791BE5F51962FC0C92391D,0x6C6F63616C686F73744031303937236D7172756E2D623538623737666664366233303462312D67726F757020302E312E302030203020,1798681276324),
(0xB974E03B0782B954CA3C393400890F87DD15D7AA1282054BCB150F140210DD85,0x6F72646572,9223372036854775807);
CREATE TABLE `mqrun_done` (
  `digest` varbinary(32) NOT NULL,
  `ends_at` bigint(20) NOT NULL,
  PRIMARY KEY (`digest`),
  KEY `mqrun_done_end` (`ends_at`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
CREATE TABLE `mqrun_messages` (
  `seq` bigint(20) NOT NULL AUTO_INCREMENT,
  `id` varbinary(255) NOT NULL DEFAULT replace(uuid(),'-',''),
  `topic` varbinary(255) NOT NULL,
  `tag` mediumblob DEFAULT NULL,
  `message_keys` mediumblob DEFAULT NULL,
  `properties` mediumblob DEFAULT NULL,
  `sent_at` bigint(20) NOT NULL DEFAULT (timestampdiff(MICROSECOND,'1970-01-01',utc_timestamp(3)) DIV 1000),
  `due_at` bigint(20) NOT NULL DEFAULT (timestampdiff(MICROSECOND,'1970-01-01',utc_timestamp(3)) DIV 1000),
  `last_error` mediumblob DEFAULT NULL,
  `failures` bigint(20) NOT NULL DEFAULT 0,
  `dead` int(11) NOT NULL DEFAULT 0,
  `leased_by` varbinary(255) DEFAULT NULL,
  `leased_until` bigint(20) NOT NULL DEFAULT 0,
  `body` longblob NOT NULL,
  PRIMARY KEY (`seq`),
  KEY `mqrun_messages_due` (`topic`,`dead`,`due_at`,`seq`),
  KEY `mqrun_messages_order` (`topic`,`dead`,`seq`),
  KEY `mqrun_messages_leased` (`topic`,`leased_by`)
) ENGINE=InnoDB AUTO_INCREMENT=3 DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
INSERT INTO `mqrun_messages` VALUES
(2,0x3635304246364533343646353445424138343241303030303030303045363135,0x72656C6561736564,NULL,NULL,NULL,1798681261362,1798681261368,NULL,0,0,NULL,-1798681261368,0x77616974696E67);
CREATE TABLE `mqrun_outbox` (
  `seq` bigint(20) NOT NULL AUTO_INCREMENT,
  `id` varbinary(255) NOT NULL DEFAULT replace(uuid(),'-',''),
  `topic` varbinary(255) NOT NULL,
  `tag` mediumblob DEFAULT NULL,
  `message_keys` mediumblob DEFAULT NULL,
  `properties` mediumblob DEFAULT NULL,
  `sent_at` bigint(20) NOT NULL DEFAULT (timestampdiff(MICROSECOND,'1970-01-01',utc_timestamp(3)) DIV 1000),
  `due_at` bigint(20) NOT NULL DEFAULT (timestampdiff(MICROSECOND,'1970-01-01',utc_timestamp(3)) DIV 1000),
  `last_error` mediumblob DEFAULT NULL,
  `broker` varbinary(255) NOT NULL,
  `exchange` varbinary(255) DEFAULT NULL,
  `routing_key` varbinary(255) DEFAULT NULL,
  `set_aside` int(11) NOT NULL DEFAULT 0,
  `body` longblob NOT NULL,
  PRIMARY KEY (`seq`),
  KEY `mqrun_outbox_order` (`broker`,`set_aside`,`seq`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
CREATE TABLE `mqrun_schema` (
  `version` bigint(20) NOT NULL,
  PRIMARY KEY (`version`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
INSERT INTO `mqrun_schema` VALUES
(1);
